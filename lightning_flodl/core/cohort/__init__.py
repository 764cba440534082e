"""Who is in the cohort, where its ranks meet, and how it shuts down."""
