"""Tracks the cohort, the ranks that train together: who is in it, where they meet, and how it shuts down."""
