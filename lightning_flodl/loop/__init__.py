"""Lets a training loop of the user's own drive the engine. It imports no Lightning."""
