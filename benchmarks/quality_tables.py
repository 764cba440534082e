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
    like = replace(like, cohort=cohort, system=system, clock=None, window=WINDOW)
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


def _times(results: Results, mode: str) -> Iterator[Row]:
    yield "workload", "speeds", "how", "loss", "throughput", "time, of the fast rank's alone", "time, of DDP's"
    for run, seeds in results.items():
        alone = curve(results, run, "alone", "solo")
        if (
            run.system not in (mode, f"{mode}+samples")
            or len(set(run.speeds)) == 1
            or run.steps < min(alone, default=math.inf)
        ):
            continue
        paced, slept = run.clock is None, run.clock != 0
        solo, own = (
            _step_seconds(results, "idle" if paced else run.workload, cohort, system, slept=slept)
            for cohort, system in (("alone", "solo"), (run.cohort, run.system))
        )
        own = max(own, solo) if paced else own  # More than all of the throughput is the machine's drift.
        # In steps of the fast rank alone. DDP is granted free communication.
        times = [(run.steps * own if paced else seed["seconds"]) / solo for seed in seeds]
        ddp, pairs = curve(results, run, run.cohort, "ddp"), list(zip(times, seeds, strict=True))
        of_ddp = [time * min(run.speeds) / steps_to(seed["loss"], ddp) for time, seed in pairs if run.steps == LONG]
        yield (
            run.workload,
            run.cohort,
            f"{run.steps} steps, {f'windows of {run.window}' if paced else 'by the clock'}"
            + ", in slices" * (run.system != mode),
            _spread([seed["loss"] for seed in seeds], 3),
            f"{solo / own:.1%}" if slept else "",
            _spread(time / steps_to(seed["loss"], alone) for time, seed in pairs),
            _spread(of_ddp),
        )


def _losses(results: Results) -> Iterator[Row]:
    yield "workload", "speeds", "steps", "rate", "system", "clock", "loss", "steps in a window", "windows under guard"
    for run, seeds in results.items():
        windows = [
            _spread([seed.get(name, math.nan) for seed in seeds], n) for name, n in (("window", 0), ("guarded", 2))
        ]
        names = (
            run.workload,
            run.cohort,
            str(run.steps),
            f"{run.rate:g}",
            run.system,
            "" if run.clock is None else "yes",
        )
        yield *names, _spread([seed["loss"] for seed in seeds], 3), *windows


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
    return f"{_markdown(_times(results, mode))}\n\n{_markdown(_losses(results))}"
