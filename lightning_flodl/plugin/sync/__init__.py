"""Keeps the ranks alike, with the strategy's collectives, one model on all ranks, and the checks at the start."""
