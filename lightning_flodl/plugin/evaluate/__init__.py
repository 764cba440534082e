"""Runs validation, test and prediction across the ranks."""
