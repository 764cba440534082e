"""Sends the run's record what a rank knows beside its windows: its device, its activity and its evaluations.

It waits for no other rank and for no device.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ...core.protocol import states
from ...core.protocol.messages import Device, Doing, Evaluated, SumUp, ValidationCost, WillValidate
from ...rank import gauges
from ...rank.cohort import CohortHandle

# How often a rank looks at its memory, and the growth that it then tells of.
GAUGE_SECONDS = 5.0
GROWTH = 1.01
MOST_VALUES = 4


class Journal:
    """Reports to the run's record during one job.

    Each rank tells of its own device, and rank 0 of what the cohort does.
    """

    def __init__(self, cohort: CohortHandle) -> None:
        self._cohort = cohort
        self._activity = ""
        self._device: torch.device | None = None
        self._peak = -1
        self._gauge_at = 0.0
        self._values: dict[str, Tensor] = {}
        self._copied: torch.cuda.Event | None = None

    def watch(self, device: torch.device) -> None:
        self._device = device
        self.update()

    def update(self, *, at_once: bool = False) -> None:
        if self._device is None or self._cohort.alone:
            return
        if self._values and (self._copied is None or self._copied.query()):
            self._cohort.link.send(Evaluated({name: float(value) for name, value in self._values.items()}))
            self._values = {}
        if (now := time.monotonic()) >= self._gauge_at or at_once:
            self._gauge_at = now + GAUGE_SECONDS
            gauge = gauges.read(self._device)
            if gauge.peak > GROWTH * self._peak:
                self._peak = gauge.peak
                told = Device(device=str(self._device), name=gauge.name, peak=gauge.peak, capacity=gauge.capacity)
                self._cohort.link.send(told)

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Show this activity in the record while the block runs. If the block raises, the record ends there."""
        before = self._activity
        self._activity = activity
        try:
            self._tell_for_cohort(Doing(activity))
            yield
            self._tell_for_cohort(Doing(before))
        finally:
            self._activity = before

    def evaluated(self, outputs: Iterable[Mapping[str, object]]) -> None:
        """Report the losses that an evaluation has logged, or else its first value.

        Values on a GPU are sent once their copy has arrived on the host.
        """
        logged = {name: value for each in outputs for name, value in each.items() if isinstance(value, Tensor)}
        names = [name for name in logged if "loss" in name.lower()][:MOST_VALUES] or list(logged)[:1]
        if self._cohort.leads and (values := {name: logged[name] for name in names if logged[name].numel() == 1}):
            self._values = {name: value.detach().to("cpu", non_blocking=True) for name, value in values.items()}
            cards = [value.device for value in values.values() if value.is_cuda]
            self._copied = torch.cuda.current_stream(cards[0]).record_event() if cards else None
        self.update()

    def will_validate(self, every: float | None) -> None:
        self._tell_for_cohort(WillValidate(every))

    def validation_costs(self, cost: ValidationCost) -> None:
        if not self._cohort.alone:
            self._cohort.link.send(cost)

    def summary(self) -> str:
        """On rank 0, the table that ends a `fit`."""
        if not self._cohort.leads or self._cohort.alone:
            return ""
        self._cohort.link.send(SumUp())
        return (self._cohort.link.wait(states.ASKING).value or b"").decode()

    def _tell_for_cohort(self, message: Doing | WillValidate) -> None:
        if self._cohort.leads and not self._cohort.alone:
            self._cohort.link.send(message)
