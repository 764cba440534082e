"""Deals a DataLoader's batches to the ranks: from a common list, or from the sources of `Shards`."""
