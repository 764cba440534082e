"""Defines how the ranks' parameters are averaged into one model."""
