"""Divides a Trainer call's time into slices, with what each rank did in them. Slices add up, so few can cover a run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .record import Row

# What a rank does in a window, and what all ranks do between windows.
IN_WINDOW = ("compute", "loading", "averaging", "waiting")
START = "start-up"
EPOCH = "epoch change"
CHECKPOINT = "checkpoint"
OTHER = "other"
END = "ending"
VALIDATION = "validation"
EVALUATIONS = (VALIDATION, "test", "prediction")
MOST_SLICES = 120


class Work(NamedTuple):
    """Counts a rank's seconds by activity, and its steps.

    Under `deal="samples"` a step may be larger or smaller than the script's own. So `full_steps` counts the samples, in
    units of the script's own step. Of those, `timed_steps` took `timed_seconds`, and had no warm-up.
    """

    compute: float
    loading: float
    averaging: float
    waiting: float
    steps: float
    full_steps: float
    timed_steps: float
    timed_seconds: float

    @property
    def seconds(self) -> float:
        return self.compute + self.loading + self.averaging + self.waiting

    @property
    def speed(self) -> float:
        """Full steps per second while it steps. A warm-up counts only if there is nothing else."""
        if self.timed_steps and self.timed_seconds:
            return self.timed_steps / self.timed_seconds
        return self.full_steps / (self.compute + self.loading) if self.compute + self.loading else 0.0


@dataclass
class Slice:
    """Sums up a stretch of a call's time: the ranks' work in its windows, and the pauses between them.

    `work` has an array for each cohort that there was: a row for each field of Work, and a column for each member.
    `lost` is the cohort's time by what it was lost to, in which a rank counts by its speed. Like `timed_steps` and
    `timed_seconds`, it leaves out each cohort's first window. `cut` counts the windows that a stop ended.
    `longest` has the seconds of the longest pause of each kind.
    """

    start: float
    end: float
    pieces: int = 0
    windows: int = 0
    cut: int = 0
    timed_steps: float = 0.0
    timed_seconds: float = 0.0
    pauses: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    longest: dict[str, float] = field(default_factory=dict)
    lost: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    work: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)

    def add(self, other: "Slice") -> None:
        self.end = other.end
        self.pieces = self.pieces + other.pieces
        self.windows = self.windows + other.windows
        self.cut = self.cut + other.cut
        self.timed_steps += other.timed_steps
        self.timed_seconds += other.timed_seconds
        for own, others in ((self.pauses, other.pauses), (self.lost, other.lost)):
            for key, seconds in others.items():
                own[key] += seconds
        for activity, seconds in other.longest.items():
            self.longest[activity] = max(seconds, self.longest.get(activity, 0.0))
        for members, work in other.work.items():
            self.work[members] = self.work[members] + work if members in self.work else work

    def by_member(self) -> dict[int, Work]:
        sums: dict[int, np.ndarray] = {}
        for members, work in self.work.items():
            for member, column in zip(members, work.T, strict=True):
                sums[member] = sums[member] + column if member in sums else column
        return {member: Work(*column.tolist()) for member, column in sums.items()}

    def account(self) -> dict[str, float]:
        """All of its seconds by activity. Those of a window are the mean over its ranks."""
        means = sum((work.mean(axis=1) for work in self.work.values()), np.zeros(len(Work._fields)))
        seconds = dict(zip(IN_WINDOW, means.tolist(), strict=False)) | self.pauses
        return {activity: each for activity, each in seconds.items() if each > 1e-6}

    def costs(self) -> dict[str, float]:
        """The seconds of its timed windows and its pauses, by the activity that they were lost to.

        This differs from `account` in two ways. A rank counts by its speed, and the wait before a stop counts with what
        the ranks stopped for. All that was not lost is "compute".
        """
        lost = self.lost.copy()
        costs = self.pauses.copy()
        stopped_for = {each: costs[each] for each in (VALIDATION, CHECKPOINT) if costs[each]} or {OTHER: 1.0}
        for activity, seconds in stopped_for.items():
            costs[activity] += lost["stops"] * seconds / sum(stopped_for.values())
        costs[EPOCH] += lost["epochs"]
        costs["loading"] = lost["loading"]
        costs["averaging"] = lost["link"] + lost["fold"]
        costs["waiting"] = lost["rank"] + lost["dry"]
        costs["compute"] = self.timed_seconds - sum(lost.values())
        return {activity: seconds for activity, seconds in costs.items() if seconds > 1e-6}


def merged(slices: Iterable[Slice]) -> Slice:
    total = Slice(0.0, 0.0)
    for each in slices:
        total.start = total.start if total.pieces else each.start
        total.add(each)
    return total


def coarser(slices: Iterable[Slice], seconds: float) -> list[Slice]:
    """Merge neighbouring slices until each lasts at least `seconds`."""
    longer: list[Slice] = []
    for each in slices:
        extend(longer, each, seconds)
    return longer


def extend(slices: list[Slice], piece: Slice, seconds: float) -> None:
    if not slices or slices[-1].end - slices[-1].start >= seconds:
        slices.append(Slice(piece.start, piece.start))
    slices[-1].add(piece)


def of_pause(activity: str, start: float, end: float) -> Slice:
    seconds = {activity: end - start}
    return Slice(start, end, pieces=1, pauses=defaultdict(float, seconds), longest=seconds)


def _why_ranks_wait(row: Row, *, in_step: bool) -> str:
    if row.get("lockstep") or (in_step and not row.get("dry")):
        return "rank"
    if row.get("dry") or (row.get("data") == "streams" and min(row["steps"]) == max(row["steps"])):
        return "dry"
    return {"epoch": "epochs", "segment": "stops"}.get(row.get("ends", ""), "rank")


def _waits_in_steps(row: Row) -> np.ndarray:
    """The seconds that each rank has waited for others in collective calls within its steps.

    Such calls make all ranks look equally fast. The time that the last rank to come spends in them is their own cost,
    and does not count as waiting.
    """
    waited = np.array(row.get("collective_seconds") or [0.0] * len(row["steps"]))
    cost = min((each for each, steps in zip(waited, row["steps"], strict=True) if steps), default=0.0)
    beyond_cost: np.ndarray = np.maximum(0.0, waited - cost)
    return beyond_cost


def steps_of(row: Row) -> float:
    """All ranks' steps in a window, in units of the script's own step."""
    sizes = row.get("batch_sizes") or [1.0] * len(row["steps"])
    return float(sum(steps * size for steps, size in zip(row["steps"], sizes, strict=True)))


def of_window(row: Row, start: float, *, is_first: bool, begins_epoch: bool, in_step: bool) -> Slice:
    """The slice for one `row` of windows.jsonl, which in releases up to 0.2.0 has none of WindowCauses.

    The window that `is_first` with its cohort has a new rank's warm-up, or the wait for a lost one. Ranks that are
    `in_step` all take the same steps.
    """
    seconds = row["time"] - start
    reduce = row["reduce_seconds"]
    fetches = row.get("fetch_seconds")
    per_rank = (row["steps"], row["compute_seconds"], row["wait_seconds"], row["step_seconds"])
    steps, stepping, waits, costs = np.array(per_rank, float)
    sizes = np.array(row.get("batch_sizes") or np.ones_like(steps))
    full_steps = steps * sizes
    waits = np.minimum(waits, seconds)
    # What even the last rank to finish waits for is the average: the reduce, and the way to and from it.
    averaging = np.minimum(waits, reduce if is_first else max(reduce, waits.min()))
    in_steps = np.minimum(_waits_in_steps(row), seconds - waits)
    if in_steps.any():
        waits = waits + in_steps
        stepping = stepping - in_steps
        costs = stepping / np.maximum(steps, 1)
    loading = np.minimum(fetches or 0.0, seconds - waits)
    timed = (0 * steps, 0 * steps) if is_first else (full_steps, stepping)
    work = np.array((seconds - waits - loading, loading, averaging, waits - averaging, steps, full_steps, *timed))
    piece = Slice(start, row["time"], pieces=1, windows=1, cut=bool(row.get("ends")))
    piece.work[tuple(row["members"])] = work
    if is_first:
        return piece
    speeds = sizes / costs if costs.all() and sizes.any() else np.ones_like(costs)
    weights = speeds / speeds.sum()
    _, loaded, averaged, waited = (work[: len(IN_WINDOW)] @ weights).tolist()
    # A loader that has just started delivers its first batches late.
    filled = float(np.clip(stepping - steps * costs, 0, loading) @ weights) if begins_epoch else 0.0
    linked = averaged * (1 - row.get("fold_seconds", 0.0) / reduce) if reduce and len(set(row["hosts"])) > 1 else 0.0
    piece.lost.update(loading=loaded - filled, epochs=filled, link=linked, fold=averaged - linked)
    piece.lost[_why_ranks_wait(row, in_step=in_step)] += waited
    piece.timed_steps = float(full_steps.sum())
    piece.timed_seconds = seconds
    return piece
