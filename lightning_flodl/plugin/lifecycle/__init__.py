"""Fits the engine's entering, joining and halting to a Trainer, and serves spawned and forked ranks."""
