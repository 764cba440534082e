"""Getting into a cohort, joining a running one, and halting."""
