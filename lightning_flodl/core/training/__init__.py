"""A `fit` as segments, windows and rounds, for the coordinator and for a rank."""
