"""Every use of a private name of Lightning, torchmetrics or the DataLoader.

Our own names here never start with an underscore, so `private_names` can find all of theirs, and check them.
"""
