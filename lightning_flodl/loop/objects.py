"""Holds the objects that the script has given to `setup`, and takes and restores their state."""

from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import asdict
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from ..core.errors import quoted
from ..engine.checkpoint import values
from ..engine.checkpoint.types import StateDict
from ..engine.model import followers, moments
from ..engine.model.followers import Stateful
from ..engine.model.kernel_flags import KernelFlags
from ..engine.model.moments import Moments
from ..engine.model.tuning import Tuning
from ..rank import torch_internals
from ..rank.tensors import IGNORED
from .schedulers import Schedule, SchedulerProxy

# The state of another object is copied at each span's end only up to this size.
MOST_BYTES = 2**20
KINDS = ("modules", "optimizers", "schedulers", "dicts", "others")


def _has(objects: Sequence[object] | nn.ModuleList, wanted: object) -> bool:
    return any(each is wanted for each in objects)


def _storable(state: object) -> object:
    """A copy with Python's numbers in place of numpy's, which a plain `torch.load` refuses."""
    return tree_map_only(np.generic, lambda number: number.item(), values.copied(state))


class Objects:
    """The script's modules, optimizers, schedulers, dicts and other objects with a state, in the order of `setup`.

    Their state has three parts: the modules' tensors, the optimizers' moments, and the `rest`, which is small.
    """

    def __init__(self, device: torch.device) -> None:
        self.modules = nn.ModuleList()
        self.optimizers: list[Optimizer] = []
        self.schedules: list[Schedule] = []
        self.dicts: list[MutableMapping[Hashable, object]] = []
        self.others: list[Stateful] = []
        self._device = device

    def add(self, given: object) -> object:
        """Take in one object, and return what the script should use in its place."""
        if isinstance(given, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise TypeError(f"setup was given a {type(given).__name__}. Give it the module itself, with no wrapper.")
        if isinstance(given, DataLoader):
            raise TypeError("setup was given a DataLoader. Give that to train(), which keeps the place in it.")
        if isinstance(given, SchedulerProxy):
            given = given.__wrapped__
        if isinstance(given, nn.Module):
            self._add_module(torch_internals.uncompiled(given))
        elif isinstance(given, Optimizer):
            if self.known_as(given) is None:
                self.optimizers.append(given)
        elif isinstance(given, LRScheduler):
            return SchedulerProxy(self._schedule_of(given))
        elif isinstance(given, Stateful):
            if not _has(self.others, given):
                self.others.append(given)
        elif isinstance(given, MutableMapping):
            if not _has(self.dicts, given):
                self.dicts.append(given)
        else:
            raise TypeError(
                f"setup cannot keep the {type(given).__name__} {quoted(given)}. It takes modules, optimizers, "
                'schedulers, dicts and objects with `state_dict`. Put a value into a dict, as in {"best": 0.0}.'
            )
        return given

    def known_as(self, optimizer: Optimizer) -> Optimizer | None:
        """The optimizer of ours that is this one, or wraps it, or is wrapped by it."""
        return next((each for each in self.optimizers if each.param_groups is optimizer.param_groups), None)

    def check(self) -> None:
        """Raise unless the objects are all that training needs, and belong together."""
        if not self.modules or not self.optimizers:
            raise ValueError("train() needs a module and an optimizer. Call setup(model, optimizer) before it.")
        own = {id(each) for each in self.modules.parameters()}
        scheduled = [getattr(each, "optimizer", None) for each in (*self.schedulers, *self.others)]
        for optimizer in self.optimizers:
            name = type(optimizer).__name__
            groups = optimizer.param_groups
            if stray := [each for group in groups for each in group["params"] if id(each) not in own]:
                raise ValueError(
                    f"{name} steps a tensor of shape {list(stray[0].shape)} that is in no module which setup was "
                    "given, so each rank would train its own. Pass its module to setup, or nn.ParameterList([tensor])."
                )
            has_scheduler = any(getattr(each, "param_groups", None) is groups for each in scheduled)
            if "initial_lr" in groups[0] and not has_scheduler:
                raise ValueError(
                    f"{name} has a scheduler that setup was not given, which would count this rank's own steps. Use "
                    '`scheduler = setup(scheduler)`. If there is none, delete "initial_lr" from its param_groups.'
                )

    @property
    def schedulers(self) -> list[LRScheduler]:
        return [schedule.scheduler for schedule in self.schedules]

    @property
    def groups(self) -> list[StateDict]:
        """The parameter groups of all optimizers."""
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def scheduler_states(self) -> list[StateDict]:
        return [cast(StateDict, values.plain(each.state_dict())) for each in self.schedulers]

    def counts(self) -> dict[str, int]:
        return {kind: len(getattr(self, kind)) for kind in KINDS}

    def followers(self) -> dict[str, Stateful]:
        """The other objects that should be alike on all ranks. A GradScaler suits its own device."""
        return {str(at): each for at, each in enumerate(self.others) if not isinstance(each, torch.amp.GradScaler)}

    def states(self) -> StateDict:
        """Each object's own `state_dict`, in a list for each kind."""
        return {
            "modules": [each.state_dict() for each in self.modules],
            "optimizers": [each.state_dict() for each in self.optimizers],
            "schedulers": self.scheduler_states(),
            "dicts": [_storable(dict(each)) for each in self.dicts],
            "others": [each.state_dict() for each in self.others],
        }

    def moments(self) -> list[Moments]:
        saved = [each.state_dict() for each in self.optimizers]
        return list(map(moments.of, saved, Tuning.of(self.modules, self.optimizers).groups))

    def rest(self) -> StateDict:
        """A copy of all but the modules' tensors and the moments. Another object that is large has None in it."""
        tuning = Tuning.of(self.modules, self.optimizers)
        saved = [each.state_dict() for each in self.optimizers]
        others = [each.state_dict() for each in self.others]
        return {
            "counts": self.counts(),
            "tuning": asdict(tuning),
            "optimizers": _storable(list(map(moments.without, saved, tuning.groups))),
            "schedulers": self.scheduler_states(),
            "moved_to": [schedule.moved_to for schedule in self.schedules],
            "dicts": [_storable(dict(each)) for each in self.dicts],
            "others": [_storable(each) if values.size_of(each) <= MOST_BYTES else None for each in others],
        }

    def load_rest(self, rest: StateDict, given_moments: Sequence[Moments]) -> None:
        """Load what `rest` has copied, and the moments with it. Objects that were set up later stay as they are."""
        tuning = Tuning(**rest["tuning"])
        own_flags = KernelFlags(self.optimizers)
        tuning.apply(self.modules, self.optimizers)
        all_moments = [*given_moments, *[dict[str, object]()] * len(self.optimizers)]
        states = map(moments.put_into, values.copied(rest["optimizers"]), tuning.groups, all_moments)
        for optimizer, state in zip(self.optimizers, states, strict=False):
            optimizer.load_state_dict(state)
        own_flags.restore()
        for schedule, state, step in zip(self.schedules, rest["schedulers"], rest["moved_to"], strict=False):
            schedule.scheduler.load_state_dict(schedule.scheduler.state_dict() | values.copied(state))
            schedule.moved_to = step
        self.load_dicts(rest["dicts"])
        self.load_others(rest["others"])

    @staticmethod
    def update_dict(own: MutableMapping[Hashable, object], entries: dict[Hashable, object]) -> None:
        """A tensor goes to the device that its namesake is on."""
        for key, value in entries.items():
            before = own.get(key)
            if isinstance(before, torch.Tensor) and isinstance(value, torch.Tensor):
                value = value.to(before.device)
            own[key] = value

    def load_dicts(self, states: Sequence[dict[Hashable, object] | None]) -> None:
        for own, state in zip(self.dicts, values.copied(states), strict=False):
            self.update_dict(own, state or {})
            for key in [key for key in own if state is not None and key not in state]:
                del own[key]

    def load_others(self, states: Sequence[StateDict | None]) -> None:
        for other, state in zip(self.others, states, strict=False):
            if state:  # That of a GradScaler which is switched off is empty, and one that is on would refuse it.
                followers.load(other, values.copied(state), self._device)

    def _add_module(self, module: nn.Module) -> None:
        if _has(self.modules, module):
            return
        ignored = [f"{len(self.modules)}.{name}" for name in getattr(module, IGNORED, ())]
        setattr(self.modules, IGNORED, [*getattr(self.modules, IGNORED, ()), *ignored])
        self.modules.append(module)

    def _schedule_of(self, scheduler: LRScheduler) -> Schedule:
        if not _has(self.schedulers, scheduler):
            self.schedules.append(Schedule(scheduler))
        return next(each for each in self.schedules if each.scheduler is scheduler)
