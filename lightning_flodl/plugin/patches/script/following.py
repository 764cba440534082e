"""Finds out whether a stream is sharded anew when ranks come or go.

A stream is taken to be so if it asks how many ranks there are. If that is not seen, a change of ranks ends the run with
a save, and with an error that names the fix.
"""

import copy
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from torch.utils.data import DataLoader, Dataset, Sampler

from ....engine.loaders.dataloaders import act_as_worker, keep_loaders_from_asking
from ....engine.loaders.forking import run_in_fork
from ....engine.overrides import Overrides
from ....rank.cohort import SIZE_LISTENERS
from ...lightning.other_trainers import another_is_running

_SECONDS = 30.0
_MOST_PARTS = 100


class _Asked(BaseException):
    """Ends the trial read of a stream as soon as the stream asks for the world size."""


@contextmanager
def noting(asked: Callable[[], None]) -> Iterator[None]:
    """Calls `asked` whenever code in the block reads the world size, from the cohort or from the environment.

    The Trainer and `torch.distributed` both ask the cohort.
    """
    look_up = type(os.environ).__getitem__

    def noted_variable(environment: "os._Environ[str]", name: str) -> str:
        if name == "WORLD_SIZE" and not another_is_running():
            asked()
        return look_up(environment, name)

    with Overrides() as overrides:
        SIZE_LISTENERS.append(asked)
        overrides.callback(SIZE_LISTENERS.remove, asked)
        overrides.patch(type(os.environ), "__getitem__", noted_variable)
        yield


def kept_sizes(holder: object, depth: int = 4) -> Iterator[int]:
    """The world sizes that a loader, its dataset or their parts have noted down."""
    names = getattr(holder, "__dict__", {})
    yield from (size for name in ("world_size", "num_replicas") if isinstance(size := names.get(name), int))
    for name, value in names.items() if depth else ():
        for each in value[:_MOST_PARTS] if isinstance(value, list | tuple) else (value,):
            if isinstance(each, Dataset | Sampler) or "env" in name:
                yield from kept_sizes(each, depth - 1)


def asks_as_it_starts(loader: Iterable[object]) -> bool:
    """Whether the loader asks for the world size on the way to its first batch.

    A fork does the reading, so this process's own copy stays as it is.
    """

    def asked() -> None:
        raise _Asked

    def begin() -> bool:
        own = loader
        keep_loaders_from_asking()
        try:
            with noting(asked), suppress(Exception):
                if isinstance(loader, DataLoader):
                    act_as_worker(loader)
                    vars(own := copy.copy(loader)).update(num_workers=0, pin_memory=False, persistent_workers=False)
                    vars(own).update(timeout=0, prefetch_factor=None, _iterator=None)
                next(iter(own))
        except _Asked:
            return True
        return False

    return bool(run_in_fork(begin, _SECONDS))
