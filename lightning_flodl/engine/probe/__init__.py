"""Measures links and losses for `probe`, and keeps a probed script from leaving anything behind."""
