"""Keeps one model on all ranks, and moves it from each average to the start of the next window."""
