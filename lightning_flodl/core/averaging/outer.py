"""Takes the outer step, which turns the ranks' mean step into the next average. The cpu and nccl modes both use it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic

from ..options import OuterRule
from .layout import TRAINED, Array, Region

# What rounding may leave of a value that all ranks have set to zero, as a share of that value, by the region's grid.
_LEFT_BY_ROUNDING = {"": 1e-6, "float16": 2**-10, "bfloat16": 2**-7}


@dataclass(slots=True)
class Side(Generic[Array]):
    """Holds part of an average, before or after a step, with the outer rule's state for it if the layout keeps one."""

    values: Array
    velocity: Array | None


@dataclass(frozen=True, slots=True)
class Lead:
    """Says how far ahead of the average the ranks start their next window.

    With `step` for the average less the last start:

        move = step + flatten * (the flattened step - step)
        start = last start + (1 + stretch) * move + momentum * (average - last average)

    `bounds` has, for each trained tensor, the lowest value that any rank holds, and then minus the highest.
    """

    stretch: float
    momentum: float
    flatten: float
    bounds: tuple[float, ...]


def outer_step(
    rule: OuterRule,
    region: Region,
    step: Array,
    scale: float,
    last: Side[Array],
    new: Side[Array],
    sub: Callable[..., Array],
) -> None:
    """Write the next average to `new`, from the `last` one and the mean `step`, which may be overwritten.

    Here `step` is the start less the average, as a gradient would be. This runs on every region, on numpy's arrays and
    on torch's tensors, so a rule must leave alone any region that is not TRAINED.

    `new` may share memory with `step` or with `last`. `sub` is numpy's or torch's subtraction.
    """
    if new.velocity is not None and last.velocity is not None and rule.has_momentum:
        new.velocity[:] = last.velocity
        new.velocity *= rule.momentum
        new.velocity += step
        if rule.name == "nesterov":
            step += new.velocity * rule.momentum
        else:
            assert rule.name == "slowmo", f"The outer rule {rule.name} has no arithmetic here."
            step[:] = new.velocity
        step *= rule.lr
    elif new.velocity is not None:
        new.velocity[:] = 0
    if region.kind == TRAINED and scale != 1.0:
        step *= scale  # Not fused with the subtraction, which devices would round differently.
    if region.kind != TRAINED or rule.name != "extrapolate":
        sub(last.values, step, out=new.values)
        return
    noise = abs(last.values)
    noise *= _LEFT_BY_ROUNDING[region.grid]
    sub(last.values, step, out=new.values)
    new.values[abs(new.values) < noise] = 0  # So that pruned weights are zero to the last bit.


def keep_within(lead: Lead, averages: Iterable[Array], clamp: Callable[[Array, float, float], object]) -> None:
    """Clamp each trained tensor of the average to the range that the ranks' copies of it have.

    Rounding could take it outside. This way, what a script clamps stays clamped.
    """
    for average, low, minus_high in zip(averages, lead.bounds[::2], lead.bounds[1::2], strict=False):
        clamp(average, low, -minus_high)
