"""Turns what the `probe` command measures into a forecast of throughput, and into advice on ranks and options."""
