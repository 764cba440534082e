"""Runs the processes beside the ranks: the run's coordinator, and each host's agent. Neither imports torch."""
