"""Keeps the ranks alike, with the strategy's collectives and the checks at the start."""
