"""Holds the code that runs in a DataLoader and its workers. It needs torch, and no Lightning."""
