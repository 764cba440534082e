"""Watches the script's own objects, to learn what DDP would have done for them."""
