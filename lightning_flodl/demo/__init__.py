"""The training run behind `flodl-lightning demo`."""
