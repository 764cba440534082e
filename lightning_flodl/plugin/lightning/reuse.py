"""Lets one strategy object serve several Trainers, as happens with a name from the registry.

Lightning stores a Trainer's devices, plugins and model in its strategy. So the first Trainer gets the object, and each
later one a copy. A copy or a pickle holds only what the user gave, and the rest travels with the Trainer.
"""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

from typing_extensions import Self

from ...core.version import STRATEGY_FORMAT, check_format
from .types import ClusterEnvironment, DDPStrategy

KEY = "elche"


@dataclass(frozen=True)
class Place:
    """A stand-in for a cluster environment, with fixed ranks and a fixed world size.

    A strategy that runs alone has one, and so has a copy of a strategy, such as a DataLoader's worker gets.
    """

    numbers: tuple[int, int, int, int]

    def global_rank(self) -> int:
        return self.numbers[0]

    def local_rank(self) -> int:
        return self.numbers[1]

    def node_rank(self) -> int:
        return self.numbers[2]

    def world_size(self) -> int:
        return self.numbers[3]

    def teardown(self) -> None:
        pass


@dataclass
class Origin:
    """The arguments that a strategy was built from, and whether a Trainer has `taken` it.

    `names` are the attributes that its constructor sets. Any other attribute is a subclass's.
    """

    options: Mapping[str, object]
    plugins: dict[str, object]
    names: frozenset[str]
    taken: bool = False


class Reusable(DDPStrategy):
    """The base of our strategy that gives each further Trainer a fresh copy, and pickles without a Trainer's state."""

    origin: Origin
    asks_for_one_device: bool
    expects_all_predictions: bool
    runs_alone: bool

    def decide_on_running_alone(self) -> None:
        raise NotImplementedError

    def alone_in_a_call(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def rebuild(self, **arguments: object) -> None:
        raise NotImplementedError

    def being_connected(self, asked: object, *, is_imposed: bool) -> AbstractContextManager[None]:
        """Encloses Lightning's choice of a Trainer's accelerator and plugins. `asked` is its `devices`.

        The strategy `is_imposed` if it comes from the environment, and so the script may know nothing of it.
        """
        raise NotImplementedError

    def keep_origin(self, options: Mapping[str, object], earlier: set[str]) -> None:
        """Call this at the end of the constructor. `earlier` names the attributes that a subclass had set before."""
        self.origin = Origin(options, self.plugins_now(), frozenset({"origin", *vars(self)} - earlier))

    def plugins_now(self) -> dict[str, object]:
        return {
            "accelerator": self._accelerator,
            "parallel_devices": [str(device) for device in self.parallel_devices or ()],
            "cluster_environment": self.cluster_environment,
            "checkpoint_io": self._checkpoint_io,
            "precision_plugin": self._precision_plugin,
        }

    def for_a_trainer(self) -> Self:
        if not self.origin.taken:
            self.origin.plugins = self.plugins_now()
            self.origin.taken = True
            return self
        other = copy.copy(self)
        other.cluster_environment = cast("ClusterEnvironment | None", self.origin.plugins["cluster_environment"])
        return other

    def __getstate__(self) -> dict[str, object]:
        origin = self.origin
        placed = self.origin.taken and self.cluster_environment is not None
        stored = {
            "version": STRATEGY_FORMAT,
            "arguments": dict(origin.options) | (origin.plugins if origin.taken else self.plugins_now()),
            "place": (self.global_rank, self.local_rank, self.node_rank, self.world_size) if placed else None,
        }
        return {name: value for name, value in vars(self).items() if name not in origin.names} | {KEY: stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop(KEY, {})
        check_format(stored.get("version"), STRATEGY_FORMAT, "This pickled ElCheStrategy")
        self.rebuild(**stored["arguments"])
        vars(self).update(state)
        if stored["place"]:
            self.origin.taken = True
            self.cluster_environment = cast(ClusterEnvironment, Place(stored["place"]))


class InUse:
    """Carries a strategy's whole state along when its Trainer, which holds this, is copied or pickled.

    A spawned rank gets its Trainer in that way.
    """

    def __init__(self, strategy: Reusable) -> None:
        self.strategy = strategy
        strategy.origin.taken = True

    def __getstate__(self) -> tuple[Reusable, dict[str, object]]:
        names = self.strategy.origin.names - {"_lightning_optimizers"}  # Lightning's wrappers cannot be pickled.
        return self.strategy, {name: value for name, value in vars(self.strategy).items() if name in names}

    def __setstate__(self, state: tuple[Reusable, dict[str, object]]) -> None:
        self.strategy, attributes = state
        vars(self.strategy).update(attributes)
        self.strategy.optimizers = self.strategy.optimizers
