"""Follows the script's torchmetrics objects through a fit: what each is called, and when it was made and last reset.

That decides whether what a lost rank had in a metric still counts. Times are the numbers of windows, which are the same
on all ranks: something happens "at" the last window that this rank has handed in.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps

from torchmetrics import Metric, MetricCollection

from ....engine.overrides import Overrides
from ...lightning.other_trainers import another_is_running
from .metric_search import find_metrics, is_lightnings

BEFORE_THE_FIT = -1


@dataclass
class Life:
    """Records one metric's name, and the windows at which it was made, named and last reset.

    Its `generation` changes with each reset. A `foreign` metric was made by another Trainer.
    """

    metric: weakref.ref[Metric]
    generation: int
    name: str = ""
    named_at: float = math.inf
    made_at: int = BEFORE_THE_FIT
    reset_at: int = BEFORE_THE_FIT
    foreign: bool = False


class MetricLives:
    """Keeps a `Life` for each torchmetrics object, by noting when metrics are made and reset.

    `roots` gives the objects from which the search for metrics starts. `window` is the present time.
    """

    def __init__(self, roots: Callable[[], Mapping[str, object]], overrides: Overrides) -> None:
        self.window = 0
        self._roots = roots
        self._lives: dict[int, Life] = {}
        self._named: dict[str, Life] = {}
        self._collections = weakref.WeakSet[MetricCollection]()
        self._unsought: list[Life] = []
        self._in_forward: set[int] = set()
        self._generations = itertools.count()
        self._listen(overrides)
        self._search()

    def of(self, metric: Metric) -> Life:
        """Metrics are told apart by `id`, since torchmetrics gives `==` and `hash` other meanings."""
        key = id(metric)
        if key not in self._lives:
            reference = weakref.ref(metric, lambda _: self._lives.pop(key, None))
            self._lives[key] = Life(reference, next(self._generations))
        return self._lives[key]

    def with_name(self, metric: Metric) -> Life:
        """The metric's life, after any search that is due and may give the metric a name."""
        self._search_if_due()
        return self.of(metric)

    def named(self) -> dict[str, Metric]:
        """The metrics that have a name."""
        self._search_if_due()
        for collection in self._collections:
            # It updates one metric for all that share a state. In older releases the others catch up only here.
            collection.values(copy_state=False)
        return {name: metric for name, life in self._named.items() if (metric := life.metric()) is not None}

    def _search_if_due(self) -> None:
        """The search is repeated only if a new metric has been made and kept."""
        if any(life.metric() is not None for life in self._unsought):
            self._search()
        self._unsought.clear()

    def _search(self) -> None:
        found = []
        for name, each in find_metrics(self._roots()):
            if isinstance(each, Metric):
                found.append((name, self.of(each)))
            else:
                self._collections.add(each)
        for name, life in found:
            holder = self._named.get(name)
            if holder is not None and holder is not life and not life.name:
                holder.name = ""
                holder.named_at = math.inf
                life.reset_at = self.window  # To put a new metric in the place of another is a way to reset it.
                del self._named[name]
        for name, life in found:
            if not life.name and not life.foreign and name not in self._named:
                life.name = name
                life.named_at = self.window
                self._named[name] = life

    def _was_made(self, metric: Metric) -> None:
        life = self.of(metric)
        life.foreign = another_is_running()
        if not metric.update_count:  # A copy of a metric is as old as the batches in it.
            life.made_at = self.window
        if not life.foreign and not is_lightnings(type(metric)):
            self._unsought.append(life)

    def _was_reset(self, metric: Metric) -> None:
        if id(metric) not in self._in_forward:  # `forward` resets a metric too, and then puts its state back.
            life = self.of(metric)
            life.reset_at = self.window
            life.generation = next(self._generations)

    def _listen(self, overrides: Overrides) -> None:
        """Patch `Metric` so as to hear when one is made, reset or called, since torchmetrics has no hooks for that.

        The wrappers only take notes, so every metric behaves as ever.
        """

        def followed_by(stock: Callable[..., None], note: Callable[[Metric], None]) -> Callable[..., None]:
            @wraps(stock)
            def method(metric: Metric, /, *args: object, **kwargs: object) -> None:
                stock(metric, *args, **kwargs)
                note(metric)

            return method

        stock_forward = Metric.forward

        @wraps(stock_forward)
        def forward(metric: Metric, /, *args: object, **kwargs: object) -> object:
            self._in_forward.add(id(metric))
            try:
                return stock_forward(metric, *args, **kwargs)
            finally:
                self._in_forward.discard(id(metric))

        methods = {
            "__init__": followed_by(Metric.__init__, self._was_made),
            "__setstate__": followed_by(Metric.__setstate__, self._was_made),
            "reset": followed_by(Metric.reset, self._was_reset),
            "forward": forward,
        }
        for name, method in methods.items():
            overrides.patch(Metric, name, method)
