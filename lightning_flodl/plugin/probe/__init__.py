"""Runs a rank under `flodl-lightning probe`: its `fit` is timed for seconds, writes nothing, and ends the script."""
