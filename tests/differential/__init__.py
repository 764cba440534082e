"""Random small projects, run under DDP and under El Che and compared. `python -m tests.differential` tries more."""
