"""On a process's PYTHONPATH, this switches the guard off, so that the benchmark can show what it is worth."""

from lightning_flodl.core.averaging.guard import Guard

Guard.observe = lambda *_: None
