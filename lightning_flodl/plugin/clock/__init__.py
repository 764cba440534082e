"""Keeps `global_step`, `batch_idx` and the schedulers in line with DDP while ranks take unequal numbers of steps."""
