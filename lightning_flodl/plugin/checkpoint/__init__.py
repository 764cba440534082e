"""Saves checkpoints, carries them between hosts, and resumes a fit from them."""
