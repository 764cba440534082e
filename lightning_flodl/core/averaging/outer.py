"""The outer step: from the last average and the ranks' mean step to the next average. Both reducers take it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

from ..options import OuterRule
from .layout import TRAINED, Array


@dataclass(slots=True)
class Side(Generic[Array]):
    """Part of an average, with the outer rule's state for it if the layout keeps one."""

    values: Array
    velocity: Array | None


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
