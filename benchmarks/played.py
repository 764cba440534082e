"""Plays a cohort's ranks in turn in one process, with the product's own outer step. Averaging takes no time here.

That gives the losses of a paced run at a small part of its cost, and lets other rules be played beside the product's.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from statistics import mean
from typing import Any

import lightning as L
import torch
from torch import Tensor

from lightning_flodl.core.averaging import mass
from lightning_flodl.core.averaging.extrapolation import Extrapolation, Strength
from lightning_flodl.core.averaging.outer import Lead
from lightning_flodl.rank.matrices import hidden_matrices, is_mostly_tables
from lightning_flodl.rank.start import Start
from lightning_flodl.rank.tensors import ranges_of, views_of

from .models import Model
from .played_rank import PlayedRank, add_all, copy_all
from .quality_plan import COHORTS, Run
from .quality_runs import store
from .workloads import WORKLOADS

Result = dict[str, Any]
# It yields whenever it has given the device work, and returns the result.
Play = Generator[None, None, Result]

STRENGTHS = {"0.3.0": Strength(power=1.0, most_momentum=1.0, flatten=0.0)}
# Small models leave most of a GPU idle, so this many runs share it, each on a stream of its own.
RUNS_AT_ONCE = 6


class Values:
    """A copy of a rank's trained tensors, as one vector and as views of it."""

    def __init__(self, rank: PlayedRank) -> None:
        self.bytes = torch.zeros(rank.layout.nbytes, dtype=torch.uint8, device=rank.model.device)
        self.vector = self.bytes.view(torch.float32)
        self.views = views_of(self.bytes, rank.layout)
        copy_all(self.views, rank.trained)


@cache
def _data_on(workload: str, device: str) -> tuple[list[Tensor], list[Tensor]]:
    train, held_out = WORKLOADS[workload].data()
    validated = held_out[: WORKLOADS[workload].held_out]
    return [each.to(device) for each in train.tensors], [each.to(device) for each in validated]


def _make_ranks(run: Run, counts: list[int], windows: int) -> list[PlayedRank]:
    """DDP is played by one rank that takes all ranks' samples in a step."""
    L.seed_everything(run.seed, verbose=False)
    workload = WORKLOADS[run.workload]
    model = workload.model(run.rate).to(run.device)
    data = _data_on(run.workload, run.device)[0]
    batch = workload.batch * len(run.speeds) // len(counts)
    needed = windows * sum(counts) * batch
    order = torch.cat([torch.randperm(len(data[0])) for _ in range(needed // len(data[0]) + 1)])[:needed]
    steps = windows * sum(counts) // len(counts)
    ranks = []
    for samples in order.view(-1, batch).split([windows * count for count in counts]):
        ticks = torch.arange(len(samples)) * steps // len(samples)
        ranks.append(PlayedRank(model, data, samples, ticks, steps=steps, decays=run.decays))
    return ranks


@torch.no_grad()
def _scores(model: Model, run: Run) -> Result:
    columns = _data_on(run.workload, run.device)[1]
    batches = zip(*(column.split(WORKLOADS[run.workload].validation_batch) for column in columns), strict=True)
    model.eval()
    scored = [(model.scores(list(batch)), len(batch[0])) for batch in batches]
    return {name: float(sum(each[name] * count for each, count in scored)) / len(columns[0]) for name in scored[0][0]}


class Cohort:
    """Does what the relays, the coordinator and the ranks do at a window's end."""

    def __init__(self, run: Run, ranks: list[PlayedRank], counts: list[int], strength: Strength | None) -> None:
        self.rule = Extrapolation(1.0, strength)
        self.rule.is_mostly_tables = is_mostly_tables(ranks[0].model)
        self.matrices = hidden_matrices(ranks[0].model, ranks[0].optimizers)
        self.average = Values(ranks[0])
        self._last_average = Values(ranks[0])
        self._start = Values(ranks[0])
        self._advancing = Start(ranks[0].layout, self._start.bytes, ranks[0].model.device)
        self._snapshots = [Values(rank) for rank in ranks]
        self._run = run
        self._ranks = ranks
        self._steps = dict(enumerate(counts))
        self._done = 0

    def end_window(self) -> None:
        """Each rank's snapshot becomes the way from where the rank goes on to the next start."""
        for rank, snapshot in zip(self._ranks, self._snapshots, strict=True):
            copy_all(snapshot.views, rank.trained)
        weights = mass.weigh({member: mass.mass_of(count, self.rule.gamma) for member, count in self._steps.items()})
        self.average, self._last_average = self._last_average, self.average
        self.average.vector.copy_(sum(weights[at].parameters * each.vector for at, each in enumerate(self._snapshots)))
        self._advancing.advance(self._lead(), self.matrices, self._last_average.views, self.average.views)
        if not self._run.late:
            self.load_average()
        for snapshot in self._snapshots:
            torch.sub(self._start.vector, (snapshot if self._run.late else self.average).vector, out=snapshot.vector)

    def load_average(self) -> None:
        statistics = [sum(each) / len(each) for each in zip(*(rank.statistics for rank in self._ranks), strict=True)]
        for rank in self._ranks:
            copy_all(rank.trained + rank.statistics, self.average.views + statistics)

    def take_window(self) -> None:
        """A rank moves to the start with its first step, or once the late average has come."""
        for rank, way, count in zip(self._ranks, self._snapshots, self._steps.values(), strict=True):
            before_move = min(count, 1 + round(self._run.late * count))
            rank.summed_loss.zero_()
            rank.take_steps(before_move)
            if self._done:
                add_all(rank.trained, way.views)
            rank.take_steps(count - before_move)

    def _lead(self) -> Lead:
        start = self._start.vector
        mean_step = start - self.average.vector
        own_steps = [start - snapshot.vector for snapshot in self._snapshots]
        pairs = [(step, other) for step in own_steps for other in (step, mean_step, start)]
        pairs += [(mean_step, mean_step), (mean_step, start), (start, start)]
        *of_ranks, of_mean = torch.stack([one @ other for one, other in pairs]).view(-1, 3).tolist()
        ends = torch.stack([ranges_of(snapshot.views) for snapshot in self._snapshots])
        ends[:, 1::2] *= -1
        loss = float(sum(rank.summed_loss for rank in self._ranks)) / sum(self._steps.values())
        steps = self._steps
        if self._run.variant == "control":  # One rank gets the momentum of a pair.
            steps = {member: round(steps[0] * speed) for member, speed in enumerate(COHORTS["2.5:1"])}
            of_ranks *= 2
        if self._run.variant == "unguarded":
            self.rule.guard = type(self.rule.guard)()
        self._done += sum(steps.values())
        products = {member: mass.Products(*each) for member, each in enumerate(of_ranks)}
        masses = {member: mass.mass_of(count, self.rule.gamma) for member, count in steps.items()}
        measured = (steps, masses, products, mass.MeanProducts(*of_mean), ends.tolist())
        return self.rule.lead(*measured, done=self._done, loss=loss, strayed=False, late=self._run.late)


def play(run: Run, make_cohort: Callable[..., Cohort] = Cohort) -> Play:
    began = time.perf_counter()
    counts = [run.window] if run.system == "ddp" else [round(run.window * speed) for speed in run.speeds]
    windows = round(run.steps / run.window)
    ranks = _make_ranks(run, counts, windows)
    guarded = []
    if run.system in ("solo", "ddp"):
        for _ in range(windows):
            ranks[0].take_steps(run.window)
            yield
    else:
        cohort = make_cohort(run, ranks, counts, STRENGTHS.get(run.variant))
        for _ in range(windows):
            cohort.take_window()
            yield
            cohort.end_window()
            guarded.append(cohort.rule.guard.backed_off > 0)
        cohort.load_average()
    result = _scores(ranks[0].model, run) | {"seconds": time.perf_counter() - began}
    for rank in ranks:
        rank.close()
    return result | ({"guarded": mean(guarded)} if guarded else {})


def side_by_side(plays: Iterable[tuple[Run, Play]], device: str, at_once: int) -> Iterator[tuple[Run, Result]]:
    waiting = iter(plays)
    idle = [torch.cuda.Stream() for _ in range(at_once)] if device == "cuda" else [None]
    running: deque[tuple[Run, Play, torch.cuda.Stream | None]] = deque()
    while True:
        while idle and (following := next(waiting, None)):
            running.append((*following, idle.pop()))
        if not running:
            return
        run, playing, stream = running.popleft()
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                next(playing)
            running.append((run, playing, stream))
        except StopIteration as end:
            idle.append(stream)
            yield run, end.value


def play_all(runs: list[dict[str, Any]], out: str) -> None:
    torch.backends.cuda.matmul.allow_tf32 = True
    planned = [Run(**each) for each in runs]
    for run, result in side_by_side(((run, play(run)) for run in planned), planned[0].device, RUNS_AT_ONCE):
        store(run, result, out)
