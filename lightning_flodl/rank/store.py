"""Gives `torch.distributed` its key-value store, whose entries the coordinator keeps."""

import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NoReturn, TypeVar

import torch.distributed as dist

from ..core.training.phase import Caller
from .cohort import CohortHandle, RankLost, user_site

_POLL_SECONDS = 0.005
_LOSS_SECONDS = 0.5
# A thread of every NCCL group asks for this key once a second.
_NCCL_DUMP_KEY = "exception_dump"
_T = TypeVar("_T")


class CohortStore(dist.Store):
    """A `torch.distributed.Store` that passes each operation on to the coordinator.

    It lets `new_group` rendezvous, and carries `send` and `recv`. `prefix` keeps its keys apart from all others.
    """

    def __init__(self, cohort: CohortHandle, prefix: str, timeout: float) -> None:
        super().__init__()
        self.cohort = cohort
        self._prefix = prefix
        self._seconds = timeout

    def ask(self, name: str, op: str, key: str, value: bytes = b"") -> bytes | None:
        """One operation, for the user's call `name`."""
        if not self.cohort.meets(name, Caller.USER) and self.cohort.size > 1:
            raise RuntimeError(
                f"{name} was called on a rank that is joining the run, or has halted, and no other rank will answer "
                "it. Make the call in a hook that every rank runs at once, such as on_train_epoch_end."
            )
        return self.cohort.link.store(op, self._prefix + key, value)

    def poll(self, what: str, look: Callable[[], _T | None], members: Sequence[int], timeout: timedelta | None) -> _T:
        """Wait until `look` finds something, which it cannot without these members."""
        cohort = self.cohort
        seconds = timeout.total_seconds() if timeout else self._seconds
        started = checked = time.monotonic()
        lost: list[int] = []
        while (found := look()) is None:
            if lost:
                raise RankLost(f"{cohort.name(lost[0])} was lost, and {what} at {user_site()} cannot be finished.")
            if (now := time.monotonic()) - started > seconds or cohort.alone:
                others = " or ".join(cohort.name(member) for member in members if member != cohort.member)
                raise dist.DistStoreError(
                    f"{what} waited {now - started:.1f} s for {others or 'another rank'} in vain."
                )
            if now - checked > _LOSS_SECONDS:
                checked = now
                lost = [each for each in members if cohort.link.store("get", f"lost {each}") is not None]
            time.sleep(_POLL_SECONDS)
        return found

    def set(self, key: str, value: str | bytes) -> None:
        self.ask("new_group", "set", key, value.encode() if isinstance(value, str) else bytes(value))

    def add(self, key: str, value: int) -> int:
        return int(self.ask("new_group", "add", key, b"%d" % value) or b"0")

    def get(self, key: str, timeout: timedelta | None = None) -> bytes:
        return self.poll("new_group", lambda: self.ask("new_group", "get", key), self.cohort.view.members, timeout)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key, timeout)

    def check(self, keys: list[str]) -> bool:
        return keys != [_NCCL_DUMP_KEY] and all(self.ask("new_group", "get", key) is not None for key in keys)

    def delete_key(self, key: str) -> bool:
        return self.ask("Store.delete_key", "take", key) is not None

    def clone(self) -> "CohortStore":
        return self

    def compare_set(self, *_: object) -> NoReturn:
        raise RuntimeError("ElCheStrategy's store has no compare_set or append. Use a torch.distributed.TCPStore.")
