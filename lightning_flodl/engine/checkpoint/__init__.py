"""Writes checkpoint files, carries them between hosts, and copies the values that they hold."""
