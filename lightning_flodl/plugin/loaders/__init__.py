"""Supplies the batches that a rank trains on: dealt from a common list, read from `Shards`, or from its own stream."""
