"""Presents a run's record as figures, advice, text and a page."""
