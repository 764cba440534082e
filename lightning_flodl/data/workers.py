"""Wraps what torch keeps private about a DataLoader's workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.utils.data import Dataset
from torch.utils.data._utils import pin_memory, worker

pinned: Callable[[object], object] = pin_memory.pin_memory


@contextmanager
def as_worker(number: int, count: int, dataset: Dataset[object]) -> Iterator[None]:
    """Sets what `get_worker_info` says within the block. With a `count` of 0 it says that this is no worker."""
    before = worker._worker_info
    seed = 0 if before is None else before.seed
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset) if count else None
    try:
        yield
    finally:
        worker._worker_info = before
