"""Saves and restores what a rank has gathered for the hooks at the epoch's end.

That is its logged values, its torchmetrics, and the lists in which the module and the callbacks keep outputs.
Lightning's own checkpoint has none of it, and a fit that is resumed within the epoch needs it.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torchmetrics import Metric

from ...engine.checkpoint import values
from ...engine.checkpoint.types import StateDict
from ...rank.cohort import CohortHandle
from ..lightning import metrics
from ..lightning.train_loop import TrainLoop
from .metric_backups import MetricBackups

# The most that is kept of each metric and each list.
MOST_BYTES = 2**20
MOST_ITEMS = 2000
Part = StateDict
log = logging.getLogger(__name__)


def _lists(loop: TrainLoop) -> Iterator[tuple[str, list[object]]]:
    earlier = Counter[str]()
    owners, framework = loop.callbacks.users_objects()
    for owner in owners:
        kind = type(owner).__name__
        earlier[kind] += 1
        if owner is not None and not type(owner).__module__.startswith(f"{loop.flavor.package}.callbacks"):
            for name, value in vars(owner).items():
                if type(value) is list and name not in framework:
                    yield f"{kind}[{earlier[kind]}].{name}", value


def _last_that_fit(items: list[object]) -> list[object]:
    size = 0
    for count, item in enumerate(reversed(items)):
        size += values.size_of(item)
        if size > MOST_BYTES or count == MOST_ITEMS:
            return items[len(items) - count :]
    return items


class EpochSoFar:
    """Copies what this rank has gathered in the running epoch, and puts such copies back after a resume.

    Each rank has one for the whole fit. `earlier` has the values that were logged in this epoch before a resume.
    """

    def __init__(self, loop: TrainLoop, cohort: CohortHandle) -> None:
        self.earlier: list[metrics.EpochValues] = []
        self._loop = loop
        self._cohort = cohort

    def take(self) -> Part:
        """This rank's part, in plain types. A metric that is too large is None, and of a long list the end is kept."""
        logged = [metrics.epoch_values(self._loop.results), *self.earlier]
        states: dict[str, object] = {}
        for name, metric in self._metrics().items():
            if metric.update_count:
                state = metrics.state_of(metric)
                fits = state is not None and values.size_of(state) <= MOST_BYTES
                states[name] = (values.plain(state), metric.update_count) if fits else None
        lists = {}
        for name, items in _lists(self._loop):
            kept = _last_that_fit(items)
            if kept and (copy := values.plain(kept)) is not values.LEFT_OUT:
                on_device = any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in values.leaves(kept[-1]))
                lists[name] = {"items": copy, "on_device": on_device, "is_whole": len(kept) == len(items)}
        return {
            "member": self._cohort.member,
            "logged": [asdict(each)["logged"] for each in logged],
            "metrics": states,
            "lists": lists,
        }

    def filled_lists(self) -> set[str]:
        return {name for name, items in _lists(self._loop) if items}

    def give_back(self, parts: Sequence[Part], filled: set[str]) -> None:
        """Share out the parts of a restart record among the ranks that there are now.

        A list that the script had `filled` before the epoch's start is no list of outputs, and is left alone.
        """
        own = parts[self._cohort.rank :: self._cohort.size]
        self.earlier = [
            metrics.EpochValues({key: metrics.Logged(**each) for key, each in logged.items()})
            for part in own
            for logged in part["logged"]
            if logged
        ]
        # No rank may be left with an empty list, which the hooks at the epoch's end would fail on.
        lacking = self._give_metrics(own) | self._give_lists(own or parts[:1], filled)
        if lacking:
            log.warning("flodl: %s lack some of this epoch's batches from before the stop.", sorted(lacking))

    def _give_metrics(self, parts: Sequence[Part]) -> set[str]:
        lacking = set()
        for name, metric in self._metrics().items():
            states = [part["metrics"][name] for part in parts if name in part["metrics"]]
            kept = [state for state in states if state is not None]
            if not metrics.restore_states(metric, kept) or len(kept) < len(states):
                lacking.add(name)
        return lacking

    def _give_lists(self, parts: Sequence[Part], filled: set[str]) -> set[str]:
        device = self._loop.trainer.strategy.root_device
        lacking = set()
        for name, items in _lists(self._loop):
            stored = [] if name in filled else [part["lists"][name] for part in parts if name in part["lists"]]
            if stored:
                items.clear()
            for each in stored:
                items += apply_to_collection(each["items"], Tensor, Tensor.to, device if each["on_device"] else "cpu")
                if not each["is_whole"]:
                    lacking.add(name)
        return lacking

    def _metrics(self) -> dict[str, Metric]:
        return MetricBackups.of_fit(self._loop, self._cohort).named_metrics()
