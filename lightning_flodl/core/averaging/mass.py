"""Computes the numbers behind an average: each rank's mass and weight, the scale of the mean step, and divergence.

Everything works on steps, `last average - rank's value`. A value that no rank changed has a step of exactly zero,
so it keeps its bits.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from ..options import OuterRule
from .layout import EXACT, STATISTIC


def mass_of(steps: float, gamma: float) -> float:
    return float(steps) ** gamma if steps > 0 else 0.0


@dataclass(frozen=True, slots=True)
class Weight:
    """Holds a rank's weights in one average: for parameters, for running statistics, and for exact copies.

    Each field sums to 1 over the accepted ranks, so relays and the root only add.
    """

    parameters: float
    statistics: float
    exact: int

    def of(self, kind: str) -> float:
        if kind == EXACT:
            return self.exact
        return self.statistics if kind == STATISTIC else self.parameters


def weigh(masses: Mapping[int, float]) -> dict[int, Weight]:
    """Turn the ranks' `masses`, which are in rank order, into weights. Ranks of mass zero are left out.

    The first rank that stepped gives the buffers, however slow it is: DDP keeps what only rank 0 writes to them.
    """
    accepted = {member: mass for member, mass in masses.items() if mass > 0}
    if not accepted:
        return {}
    total = math.fsum(accepted.values())
    donor = next(iter(accepted))
    by_mass = {mass: Weight(mass / total, 1 / len(accepted), 0) for mass in set(accepted.values())}
    weights = {member: by_mass[mass] for member, mass in accepted.items()}
    return weights | {donor: replace(weights[donor], exact=1)}


@dataclass(slots=True)
class Products:
    """Holds the inner products of a rank's step `d` with itself, the mean step `m` and the window's start `b`."""

    dd: float
    dm: float
    db: float


@dataclass(slots=True)
class MeanProducts:
    """Holds the inner products of the mean step `m` and the window's start `b`, with themselves and each other."""

    mm: float
    mb: float
    bb: float


def restoring_scale(ranks: Mapping[int, Products], mean: MeanProducts) -> float:
    """Return the factor that gives the mean step the length of the longest step.

    Steps in different directions have a mean that is shorter than they are, which acts as a lower learning rate. The
    cap keeps steps that cancel from being blown up.
    """
    if len(ranks) < 2 or not mean.mm > 0:
        return 1.0
    scale = math.sqrt(max(products.dd for products in ranks.values()) / mean.mm)
    return min(max(scale, 1.0), float(len(ranks))) if math.isfinite(scale) else 1.0


def step_scale(rule: OuterRule, ranks: Mapping[int, Products], mean: MeanProducts) -> float:
    """The factor on the mean step in the average."""
    return restoring_scale(ranks, mean) if rule.name == "restore" else 1.0


def _root(square: float) -> float:
    return math.sqrt(square) if 0 < square < math.inf else 0.0


def average_norm(mean: MeanProducts) -> float:
    return _root(mean.bb - 2 * mean.mb + mean.mm)


def local_norms(ranks: Iterable[Products | None], mean: MeanProducts) -> list[float]:
    """Return the norm of each rank's model. None stands for a rank that is not in the average, which gets 0."""
    return [_root(mean.bb - 2 * rank.db + rank.dd) if rank else 0.0 for rank in ranks]


def divergences(ranks: Iterable[Products | None], mean: MeanProducts) -> list[float]:
    """`|local - average| / |average|`, for the weighted mean before any outer rule."""
    norm = average_norm(mean)
    return [_root(rank.dd - 2 * rank.dm + mean.mm) / norm if rank and norm else 0.0 for rank in ranks]
