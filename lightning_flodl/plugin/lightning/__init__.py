"""Reads and sets what Lightning and torchmetrics keep private. To change their behaviour is the job of `patches/`.

Our own names here never start with an underscore, so tests/plugin/test_private_names.py can check all of theirs.
"""
