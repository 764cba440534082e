"""The loop of `fit`: epochs, segments, windows and steps."""
