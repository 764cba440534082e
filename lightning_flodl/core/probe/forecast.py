"""Forecasts a cohort's throughput over a whole `fit`, by playing the coordinator's own pacing with measured costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import harmonic_mean

from ..averaging.extrapolation import most_steps
from ..options import Settings
from ..pacing.cadence import ANY_LENGTH, Cadence
from ..pacing.speed import Timing
from . import dealing
from .costs import Costs
from .findings import Work

# The tuner has settled by half of these, and a longer fit goes on as it does in the other half.
WINDOWS = 300


@dataclass(frozen=True)
class Forecast:
    """Holds the expected speed and length of a `fit`, and each rank's share of the work.

    `throughput` is the optimizer steps of all ranks in a second. The fastest rank takes `window` steps between two
    averages. `seconds` is infinite for a fit that has no limit.
    """

    throughput: float
    shares: tuple[float, ...]
    window: float
    seconds: float


@dataclass(frozen=True)
class _Window:
    """Records each rank's steps in one simulated window, and the seconds that it took."""

    steps: tuple[int, ...]
    seconds: float


def _length(work: Work, ranks: int) -> float:
    return min(work.epoch_steps * work.epochs, work.ticks * ranks)


def _next_stop(work: Work, ranks: int, done: int) -> tuple[float, bool]:
    """Return where the next stop falls, counted in the cohort's steps, and whether it ends an epoch."""
    first = done - done % work.epoch_steps
    apart = work.validation * (ranks if isinstance(work.validation, int) else work.epoch_steps)
    periods = [(0.0, ticks * ranks) for ticks in work.periods]
    periods += [(first, max(ranks, int(apart)))] if apart < math.inf else []
    stops = [start + ((done - start) // period + 1) * period for start, period in periods]
    end = first + work.epoch_steps
    stop = min(end, _length(work, ranks), *stops)
    return stop, stop == end


class _Cohort:
    """Simulates a fit's windows, planned as `training.segment` plans them and run by ranks of a steady speed."""

    def __init__(self, settings: Settings, work: Work, step_seconds: Sequence[float], costs: Costs) -> None:
        self._settings = settings
        self._work = work
        self._costs = costs
        self._step = dict(enumerate(step_seconds))
        self._members = list(self._step)
        self._cadence = Cadence(settings.pacing, self._members)
        self._overlapped = settings.asynchronous and len(step_seconds) > 1
        # The steps that each rank may take ahead, and how long before the last commit it began with them.
        self._ahead: dict[int, int] = {}
        self._since: dict[int, float] = {}
        self._was_cut = True

    def windows(self) -> Iterator[_Window]:
        ranks = len(self._members)
        done = 0
        length = _length(self._work, ranks)
        stepped: set[int] = set()
        while done < length:
            stop, ends_epoch = _next_stop(self._work, ranks, done)
            steps, seconds = self._window(stop - done, stepped if ends_epoch else None, done / length)
            done += sum(steps.values())
            stepped = set() if ends_epoch and done >= stop else stepped | {m for m, count in steps.items() if count}
            yield _Window(tuple(steps.values()), seconds + self._costs.stop * (stop <= done < length))

    def _window(self, remaining: float, owed: set[int] | None, done: float) -> tuple[dict[int, int], float]:
        costs = self._costs
        step = self._step
        if self._settings.sync:
            return {m: int(m < remaining) for m in step}, max(step.values()) + costs.copy + costs.reduce
        steps, limit = self._cadence.plan(self._members, remaining, self._ahead, owed, elastic=not self._overlapped)
        if limit and not self._overlapped and sum(steps.values()) < remaining:
            steps = {m: min(count, max(1, round(limit / step[m]))) for m, count in steps.items()}
        spent = {m: min(self._since.get(m, 0.0), self._ahead.get(m, 0) * step[m]) for m in step}
        ends = {m: count * step[m] - spent[m] + costs.copy for m, count in steps.items()}
        seconds = max(ends.values()) + costs.reduce
        waits = {m: 0.0 if self._was_cut else self._since.get(m, 0.0) - spent[m] for m in step}
        timings = {m: Timing(n * step[m], min(n, 1) * step[m], 0.0, costs.copy, waits[m]) for m, n in steps.items()}
        self._look_ahead(steps, remaining - sum(steps.values()))
        self._since = {m: seconds - ends[m] for m in step}
        self._cadence.observe(
            steps,
            timings,
            seconds=seconds,
            reduce_seconds=costs.reduce,
            divergence=0.0,
            overlapped=self._overlapped,
            done=done,
            wanted=(0.0, most_steps(steps.values())) if self._settings.extrapolates(adaptive=False) else ANY_LENGTH,
        )
        return steps, seconds

    def _look_ahead(self, steps: dict[int, int], spare: float) -> None:
        wanted = {m: self._cadence.look_ahead(m, count) for m, count in steps.items() if self._overlapped}
        part = min(1.0, max(0.0, spare - len(wanted)) / max(1, sum(wanted.values())))
        self._ahead = {m: int(count * part) for m, count in wanted.items()}
        self._was_cut = part < 1 or not spare


def forecast(settings: Settings, work: Work, step_seconds: Sequence[float], costs: Costs) -> Forecast:
    """Forecast a fit from its first step to its last average, without the time in validations and checkpoints.

    `deal="auto"` is taken to see no sign. Under `"samples"`, the `step_seconds` are those of the ranks' slices.
    """
    ranks = len(step_seconds)
    if work.sources and work.sources < ranks:
        # The sources end up with the fastest ranks, and the others idle.
        working = sorted(range(ranks), key=step_seconds.__getitem__)[: work.sources]
        fewer = replace(work, ticks=work.ticks if work.ticks == math.inf else work.ticks * ranks // work.sources)
        expected = forecast(_unweighted(settings), fewer, [step_seconds[rank] for rank in working], costs)
        shares = dict(zip(working, expected.shares, strict=True))
        return replace(expected, shares=tuple(shares.get(rank, 0.0) for rank in range(ranks)))
    if settings.sync or settings.pacing.deal in ("equal", "samples"):
        # In each window, all ranks that have data left take the same steps.
        paces = dealing.paces(work, [max(step_seconds)] * ranks)
        return _play(_unweighted(settings), work, [harmonic_mean(paces)] * ranks, costs)
    if not work.has_finite_streams:
        return _play(settings, work, step_seconds, costs)
    return _play(_unweighted(settings), work, dealing.paces(work, step_seconds), costs)


def _unweighted(settings: Settings) -> Settings:
    """Drop `ratios`, for a fit in which the data or the slices decide each rank's share."""
    return replace(settings, pacing=replace(settings.pacing, ratios=None))


def _play(settings: Settings, work: Work, step_seconds: Sequence[float], costs: Costs) -> Forecast:
    ranks = len(step_seconds)
    played = []
    seconds = 0.0
    for window in islice(_Cohort(settings, work, step_seconds, costs).windows(), WINDOWS):
        played.append(window)
        if (seconds := seconds + window.seconds) >= work.seconds:
            break
    weights = [1.0] * len(played)
    if len(played) == WINDOWS:
        later = played[WINDOWS // 2 :]
        taken = sum(sum(each.steps) for each in played)
        by_steps = (_length(work, ranks) - taken) / sum(sum(each.steps) for each in later)
        repeats = max(0.0, min(by_steps, (work.seconds - seconds) / sum(each.seconds for each in later)))
        seconds += repeats * sum(each.seconds for each in later)
        weights[: WINDOWS // 2] = [1 / (1 + repeats)] * (WINDOWS // 2)
    weighted = list(zip(weights, played, strict=True))
    steps = [sum(weight * each.steps[rank] for weight, each in weighted) for rank in range(ranks)]
    return Forecast(
        throughput=sum(steps) / sum(weight * each.seconds for weight, each in weighted),
        shares=tuple(count / sum(steps) for count in steps),
        window=sum(weight * sum(each.steps) * max(each.steps) for weight, each in weighted) / sum(steps),
        seconds=seconds,
    )
