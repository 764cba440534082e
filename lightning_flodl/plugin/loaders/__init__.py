"""Follows Lightning's set-up of the training loaders, and reads the streams that stay with their ranks."""
