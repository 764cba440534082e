"""A run record as advice and as a page."""
