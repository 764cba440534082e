"""What a window did, as callbacks and `windows.jsonl` get it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class WindowReport:
    """Describes one window and its average, for `on_window_end`. Every tuple has one entry per rank, in rank order."""

    window: int
    """The number of the window in this `fit`, counted from 1."""
    epoch: int
    """The epoch in which it ended."""
    global_step: int
    """The Trainer's `global_step` at its end."""
    time: float
    """Seconds from the start of this `fit` to the average."""
    seconds: float
    """Seconds from the start of the window to its average."""
    reduce_seconds: float
    """Seconds from when the last rank had finished its steps to the average."""
    window_size: int
    """The length that windows are tuned to, in steps of the slowest rank."""
    members: tuple[int, ...]
    """A number that stays with a process when ranks are renumbered."""
    hosts: tuple[str, ...]
    """The name of each rank's host."""
    steps: tuple[int, ...]
    """Optimizer steps that went into the average."""
    mass: tuple[float, ...]
    """Each rank's weight in the average, before they are scaled to sum to 1."""
    compute_seconds: tuple[float, ...]
    """Time in steps, data loading included."""
    wait_seconds: tuple[float, ...]
    """Time spent waiting for other ranks and for the average."""
    step_seconds: tuple[float, ...]
    """The smoothed time of a step, or 0 until it has been measured."""
    divergence: tuple[float, ...]
    """`|local - average| / |average|` over the trained parameters; 0 for a rank that took no step."""
    norm_before: tuple[float, ...]
    """The norm of each rank's trained parameters. Large models are sampled."""
    norm_after: float
    """The norm of the averaged parameters."""
    outer_scale: float
    """The factor that "restore" or "extrapolate" put on the mean step."""
    loss: float | None
    """The mean of the ranks' last training losses, weighted by their steps."""
    rejected: tuple[int, ...]
    """Ranks whose parameters were not finite."""
    outer_momentum: float = 0.0
    """The share of the average's move by which "extrapolate" starts the next window ahead of it."""
    backed_off: float = 0.0
    """The share of that momentum that was held back, because the loss rose or the ranks drifted apart."""
    batch_sizes: tuple[float, ...] = ()
    """Under `deal="samples"`, the mean size of each rank's batches, where the script's own is 1. Otherwise empty."""


@dataclass(frozen=True, slots=True)
class WindowCauses:
    """What `windows.jsonl` has beside a report, to tell where the time went. Ranks are not sent it."""

    fetch_seconds: tuple[float, ...]
    """Per rank: the part of `compute_seconds` in which it waited for its loader."""
    fold_seconds: float
    """The part of `reduce_seconds` in which the busiest host computed."""
    data: str
    """One of list, shards and streams."""
    dry: tuple[int, ...]
    """Ranks that had too few data for their speed."""
    lockstep: bool
    collectives: bool
    """Whether a step has made a collective call."""
    ends: str
    """The word epoch or segment if the window ended one, and else empty."""
    done: float
    """The share of the fit that is over, by `max_steps` and `max_epochs`."""
    deadline: float | None
    """The `time` at which `max_time` ends the fit."""
    sign: str = ""
    """Why `deal="auto"` has gone to `"equal"`, if it has."""
    collective_seconds: tuple[float, ...] = ()
    """Per rank: the part of `compute_seconds` in which it waited in collective calls."""
