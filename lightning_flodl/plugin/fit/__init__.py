"""The training loop of `Trainer.fit`: its epochs, segments, windows and steps."""
