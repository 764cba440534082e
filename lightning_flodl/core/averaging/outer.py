"""The outer step: from the ranks' mean step to the next average, and to the next start. Both reducers take it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from ..options import OuterRule
from .layout import TRAINED, Array


@dataclass(slots=True)
class Side(Generic[Array]):
    """Part of an average, with the outer rule's state for it if the layout keeps one."""

    values: Array
    velocity: Array | None


@dataclass(frozen=True, slots=True)
class Lead:
    """How far the next window starts ahead of the average.

    `bounds` has, for each trained tensor, the lowest value that any rank holds, and then minus the highest.
    """

    stretch: float
    momentum: float
    bounds: tuple[float, ...]


def outer_step(
    rule: OuterRule,
    kind: str,
    step: Array,
    scale: float,
    last: Side[Array],
    new: Side[Array],
    sub: Callable[..., Array],
) -> None:
    """Write `new`, using up `step`. It may share memory with `step` or with `last`. `sub` is numpy's or torch's."""
    if new.velocity is not None and last.velocity is not None and rule.has_momentum:
        new.velocity[:] = last.velocity
        new.velocity *= rule.momentum
        new.velocity += step
        if rule.name == "nesterov":
            step += new.velocity * rule.momentum
        else:
            step[:] = new.velocity
        step *= rule.lr
    elif new.velocity is not None:
        new.velocity[:] = 0
    if kind == TRAINED and scale != 1.0:
        step *= scale  # Not fused with the subtraction, which devices would round differently.
    sub(last.values, step, out=new.values)


def lead_step(lead: Lead, average: Array, step: Array, start: Array) -> None:
    """Turn the last window's `start` into the next one's, using up `step`, which is the last average less this one."""
    start -= average
    start *= -lead.stretch
    step *= lead.momentum
    start -= step
    start += average


def keep_within(
    lead: Lead,
    averages: Iterable[Array],
    starts: Iterable[Array | None],
    clamp: Callable[[Array, float, float], object],
) -> None:
    """No trained tensor leaves the ranks' range in it, by a lead or by rounding. So what a script clamps stays so."""
    for average, start, low, minus_high in zip(averages, starts, lead.bounds[::2], lead.bounds[1::2], strict=False):
        clamp(average, low, -minus_high)
        if start is not None and math.isfinite(low + minus_high):
            clamp(start, low, -minus_high)
        elif start is not None:  # No step leads from a constant infinity.
            start[:] = average
