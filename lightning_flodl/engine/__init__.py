"""Does a rank's part in a cohort, with torch and without Lightning. A driver takes the steps that it yields."""
