"""Runs an epoch's segments and windows, and yields the steps that this rank is to take."""
