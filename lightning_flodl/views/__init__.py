"""A run record as figures, advice, text and a page."""
