"""Turns the quality benchmark's runs into tables."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import mean
from typing import Any

from .quality_plan import LONG, WINDOW, Run

# Each run, whatever its seed and device, and the result of each seed.
Results = dict[Run, list[dict[str, Any]]]
Row = tuple[str, ...]


def steps_to(loss: float, losses: dict[int, float]) -> float:
    """Interpolated in log steps. Beyond the curve's ends it goes on as its nearest piece does."""
    pieces = list(pairwise(sorted(losses.items())))
    if not pieces:
        return math.nan
    (before, above), (after, below) = next((piece for piece in pieces if piece[1][1] <= loss), pieces[-1])
    return before * (after / before) ** ((above - loss) / (above - below))


def curve(results: Results, like: Run, cohort: str, system: str) -> dict[int, float]:
    """The seeds' mean loss after each number of steps."""
    like = replace(like, cohort=cohort, system=system, clock=None, window=WINDOW, played=True, late=0.0)
    runs = [run for run in results if run == replace(like, steps=run.steps, device=run.device)]
    return {run.steps: mean(seed["loss"] for seed in results[run]) for run in runs}


def _spread(values: Iterable[float], digits: int = 2) -> str:
    found = [value for value in values if not math.isnan(value)]
    ends = f" ({min(found):.{digits}f} to {max(found):.{digits}f})" if len(found) > 1 else ""
    return f"{mean(found):.{digits}f}{ends}" if found else ""


def _step_seconds(results: Results, workload: str, cohort: str, system: str, *, slept: bool) -> float:
    """By the clock, for each of the steps that the fastest rank is meant to take."""
    timed = [run for run in results if run.clock is not None and bool(run.clock) == slept]
    runs = [run for run in timed if (run.workload, run.cohort, run.system) == (workload, cohort, system)]
    return mean(seed["seconds"] / run.steps for run in runs for seed in results[run]) if runs else math.nan


def _time_in_fast_steps(results: Results, run: Run, seed: dict[str, Any]) -> float:
    """A run that does not go by the clock is granted free averaging."""
    if run.clock is None:
        return run.steps
    return seed["seconds"] / _step_seconds(results, run.workload, "alone", "solo", slept=run.clock != 0)


def _times(results: Results, mode: str) -> Iterator[Row]:
    """DDP is granted free communication."""
    yield "workload", "speeds", "steps", "system", "how", "throughput", "time, of the fast rank's alone", "of DDP's"
    for run, seeds in results.items():
        alone = curve(results, run, "alone", "solo")
        if not run.system.startswith(mode) or run.cohort == "eight equal" or len(alone) < 2:
            continue
        times = [(_time_in_fast_steps(results, run, seed), seed["loss"]) for seed in seeds]
        ddp = curve(results, run, run.cohort, "ddp") if run.steps == LONG else {}
        yield (
            *(run.workload, run.cohort, str(run.steps), run.system, run.how),
            f"{run.steps / mean(time for time, _ in times):.1%}" if run.clock else "",
            _spread(time / steps_to(loss, alone) for time, loss in times),
            _spread(time * min(run.speeds) / steps_to(loss, ddp) for time, loss in times),
        )


def _scores(results: Results) -> Iterator[Row]:
    digits = {"loss": 4, "accuracy": 4, "prose": 3, "window": 0, "guarded": 2}
    yield "workload", "speeds", "steps", "rate", "system", "how", *digits
    for run, seeds in results.items():
        scores = [_spread([seed.get(name, math.nan) for seed in seeds], count) for name, count in digits.items()]
        yield run.workload, run.cohort, str(run.steps), f"{run.rate:g}", run.system, run.how, *scores


def _markdown(rows: Iterable[Row]) -> str:
    head, *rest = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ("---",) * len(head), *rest))


def read(out: Path) -> Results:
    results: Results = defaultdict(list)
    for path in sorted(out.glob("*.json")):
        stored = json.loads(path.read_text())
        results[replace(Run(**stored["run"]), seed=0, device="")].append(stored["result"])
    return results


def tables(out: Path, mode: str) -> str:
    results = read(out)
    return f"{_markdown(_times(results, mode))}\n\n{_markdown(_scores(results))}"
