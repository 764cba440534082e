"""Makes the cohort torch's default process group, and holds the groups that the user makes to the same rules."""

import pickle
from collections.abc import Callable
from typing import BinaryIO, cast

import torch.distributed as dist

from ..core.training.phase import Caller
from . import torch_internals, unpickling, visibility
from .group import BACKEND, CohortGroup, LocalGroup
from .store import CohortStore
from .threads import OneThreadHandle
from .visibility import Sight

_CALLS = {name for name in (*vars(LocalGroup), "send", "recv", "recv_anysource") if not name.startswith("__")}


def _unpickler(file: BinaryIO) -> pickle.Unpickler:
    return unpickling.Unpickler(file) if visibility.current() is Sight.COHORT else pickle.Unpickler(file)


class World:
    """Installs the cohort as the default process group of `torch.distributed`, and checks calls on other groups.

    `patch` replaces an attribute for as long as this process is in the cohort.
    """

    def __init__(self, cohort: OneThreadHandle, timeout: float, patch: torch_internals.Patch) -> None:
        self._cohort = cohort
        self._timeout = timeout
        # C++ holds no reference to the Python side of these objects.
        self._stores: list[CohortStore] = []
        self._groups: list[CohortGroup] = []
        for name in _CALLS & vars(dist.ProcessGroup).keys():
            patch(dist.ProcessGroup, name, self._checked(name, getattr(dist.ProcessGroup, name)))
        torch_internals.hide_default_group(lambda: visibility.current() is Sight.NOTHING, patch)
        torch_internals.unpickle_objects_with(_unpickler, patch)

    def install(self) -> None:
        """Make the cohort the default group, unless it is that already.

        This runs before each Trainer call, since scripts destroy the default group after `fit` and then go on to
        `test`.
        """
        if isinstance(dist.group.WORLD, CohortGroup):
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        cohort = self._cohort
        # torch numbers its groups from 0 again, and must not find the addresses of their namesakes.
        self._stores.append(store := CohortStore(cohort, f"torch {len(self._stores)}/", self._timeout))
        dist.Backend.register_backend(BACKEND, self._create, extended_api=True, devices=["cpu", "cuda"])
        dist.init_process_group(BACKEND, store=store, rank=cohort.rank, world_size=cohort.size)

    def uninstall(self) -> None:
        if isinstance(dist.group.WORLD, CohortGroup):
            dist.destroy_process_group()

    def resize(self) -> None:
        torch_internals.resize_groups(CohortGroup)

    def _create(self, options: torch_internals.BackendOptions, _: object) -> dist.ProcessGroup:
        ranks = list(options.global_ranks_in_group)
        name = options.group_id
        if ranks and ranks != list(range(self._cohort.size)):
            return torch_internals.gloo_group(options.store, options.group_rank, len(ranks), options.timeout, None)
        self._groups.append(group := CohortGroup(self._stores[-1], name, f" of group {name}" if ranks else ""))
        return group

    def _checked(self, name: str, stock: Callable[..., object]) -> Callable[..., object]:
        """Wrap a method of torch's own groups, so that it follows the cohort's rules for collective calls.

        Without that, a call on a gloo or NCCL group would wait for good in a window, or in the save of a halted rank.
        """
        cohort = self._cohort

        def method(group: dist.ProcessGroup, *args: object, **kwargs: object) -> object:
            own = cohort.on_own_thread and group.size() > 1 and visibility.current() is Sight.COHORT
            if not own or cohort.meets(f"{name} on a group from new_group", Caller.USER):
                return stock(group, *args, **kwargs)
            if name not in vars(LocalGroup):
                raise RuntimeError(f"{name} was called on a rank that is joining the run, or has halted.")
            local = LocalGroup(group.rank(), group.size())  # type: ignore[call-arg]
            return cast(object, getattr(local, name)(*args, **kwargs))

        return method
