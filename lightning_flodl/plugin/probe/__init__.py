"""A rank under `flodl-lightning probe`: its `fit` is timed for some seconds, writes nothing, and ends the script."""
