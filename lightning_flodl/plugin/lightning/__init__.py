"""Holds every use of a private name of Lightning, torchmetrics or the DataLoader.

Our own names here never start with an underscore, so tests/plugin/test_private_names.py can check all of theirs.
"""
