"""Makes the decisions of a run, with no I/O and no clock: events and the time come in, and commands go out."""
