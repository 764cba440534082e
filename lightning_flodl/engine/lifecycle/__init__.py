"""Gets a process into a cohort, lets it join one that is running, and halts it when a run cannot go on."""
