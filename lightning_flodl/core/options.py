"""The strategy's options, validated once, when they are built."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from .errors import MOST_QUOTED, quoted
from .values import Choice, FileName, Kind, Listed, Name, Number, Switch, Whole, is_none

MODES = ("cpu_sync", "cpu_cadence", "cpu_async", "nccl_sync", "nccl_cadence")
# The names in Lightning's registries. The mode that does not exist has one too, so that whoever tries it is told why.
_SHORT_NAMES = {"elche": "cpu_cadence"} | {f"elche_{mode}": mode for mode in (*MODES, "nccl_async")}
STRATEGY_NAMES = _SHORT_NAMES | {f"ddp_{name}": mode for name, mode in _SHORT_NAMES.items()}
DEALS = ("auto", "batches", "samples", "equal")
# The outer rules that keep a velocity, each with its default rate and momentum.
_RULES_WITH_VELOCITY = {"nesterov": (0.7, 0.9), "slowmo": (1.0, 0.4)}
OUTER_RULES = ("auto", "extrapolate", "mean", "restore", *_RULES_WITH_VELOCITY)
MOST_COUNT = 10**9
MOST_SECONDS = 10**6
MOST_RANKS = 2**16
MOST_RANKS_PER_HOST = 256
_Group = TypeVar("_Group", "Pacing", "Averaging", "Resilience")
# From a list of parameters to a torch optimizer.
OuterFactory = Callable[[list[Any]], Any]
_FROM_ZERO = Whole(0, MOST_COUNT)
_FROM_ONE = Whole(1, MOST_COUNT)
_SECONDS = Number(0.1, MOST_SECONDS)

# What each option takes. One whose default is None takes that too.
KINDS: dict[str, Kind] = {
    "window": _FROM_ONE,
    "min_window": _FROM_ONE,
    "max_window": _FROM_ONE,
    "overhead_target": Number(0, 1, "()"),
    "ratios": Listed(Number(0.000001, 10**6), 1, MOST_RANKS, "one positive number per rank, such as [2.5, 1]"),
    "max_batch_diff": _FROM_ZERO,
    "max_overshoot": _FROM_ZERO,
    "align_every": _FROM_ONE,
    "share_evaluation": Switch(),
    "deal": Choice(DEALS),
    "gamma": Number(-8, 8),
    "wire_dtype": Choice(("float32", "bfloat16", "int8", "int4")),
    "outer": Choice(OUTER_RULES),
    "easgd_alpha": Number(0, 1, "(]"),
    "outer_lr": Number(0, 100, "(]"),
    "outer_momentum": Number(0, 1, "[)"),
    "heartbeat_timeout": _SECONDS,
    "stall_timeout": _SECONDS,
    "min_ranks": Whole(1, MOST_RANKS),
    "max_failures": _FROM_ZERO,
    "save_path": FileName(),
    "may_differ": Listed(Name(), 0, 1000, 'the names of hyperparameters, or "samples", such as ["lr"]'),
    "allow_data_loss": Switch(),
}
MICRO_BATCH = Listed(Whole(1, MOST_COUNT), 1, MOST_RANKS, "one size, or one per rank, such as [None, 4]", gaps=True)


def suggest(word: object, known: Iterable[str]) -> str:
    """The fix for a word that is not among the known ones."""
    names = list(known)
    text = word[:MOST_QUOTED].lower() if isinstance(word, str) else ""
    close = [name for name in names if name.endswith(f".{text}")] or difflib.get_close_matches(text, names, n=1)
    return (f'Did you mean "{close[0]}"? ' if close else "") + f"Choose from: {', '.join(names)}."


def _shown(group: object, name: str) -> str:
    return f"{type(group).__name__}({name}={quoted(getattr(group, name))})"


def _refuse(group: object, name: str, wanted: str) -> ValueError:
    return ValueError(f"{_shown(group, name)} is not valid: use {wanted}.")


def _read(group: _Group) -> None:
    for option in fields(group):
        value = getattr(group, option.name)
        kind = KINDS[option.name]
        optional = option.default is None
        if option.name == "outer" and callable(value):
            continue
        try:
            object.__setattr__(group, option.name, None if optional and is_none(value) else kind.read(value))
        except ValueError:
            raise _refuse(group, option.name, f"{kind}{', or None' * optional}") from None


@dataclass(frozen=True)
class Pacing:
    """Sets how long a window is, and how its work is shared out. A window is the steps between two averages.

    Args:
        window: The number of steps that the slowest rank takes in a window. By default it is
            [tuned](method.md#windows). The sync modes always have one step.
        min_window: The lowest value of `window`, whether it is given or tuned.
        max_window: The highest value of `window`, whether it is given or tuned.
        overhead_target: The share of the time that averaging may take. A lower one leads to longer windows.
        ratios: The ranks' relative speeds, in place of measured ones. If you set `window` too, a run in a cadence mode
            is repeatable. In the sync modes, `ratios` needs `deal="samples"`.
        max_batch_diff: The most steps by which one rank may lead another in a window. Even without it, a rank counts
            as at most 64 times as fast as another.
        max_overshoot: In `cpu_async`, the most steps that a rank takes while it waits for an average. By default this
            follows from the measured times.
        align_every: Ends a window at each multiple of this `global_step`, so that a
            [hook sees the average](guide.md#a-hook-that-needs-the-averaged-model) there.
        share_evaluation: Whether a faster rank gets [more of an evaluation's samples](compatibility.md#evaluation).
            By default it does in a fit's later validations, if the first showed that your code cannot notice.
        deal: How the training data are [shared out](scripts.md#which-way-to-deal). `"batches"` gives a faster rank
            more steps. `"samples"` gives it a larger part of each step. `"equal"` gives every rank DDP's batches.
            `"auto"` is `"equal"` in the sync modes. In the others it is `"batches"`, until the script shows that it
            needs `"equal"`.
    """

    window: int | None = None
    min_window: int = 1
    max_window: int = 1000
    overhead_target: float = 0.05
    ratios: Sequence[float] | None = None
    max_batch_diff: int | None = None
    max_overshoot: int | None = None
    align_every: int | None = None
    share_evaluation: bool | None = None
    deal: str = "auto"

    def __post_init__(self) -> None:
        _read(self)
        if self.max_window < self.min_window:
            raise _refuse(self, "max_window", f"at least {self.min_window}, which is min_window")
        if self.window is not None and not self.min_window <= self.window <= self.max_window:
            raise _refuse(self, "window", f"one from min_window={self.min_window} to max_window={self.max_window}")


@dataclass(frozen=True)
class Averaging:
    """Sets how the ranks' parameters become one model.

    Args:
        gamma: A rank's weight in the average is `steps ** gamma`. With 0, all ranks that took a step count equally.
        wire_dtype: The type in which the `cpu_*` modes send data between hosts. The smaller types suit a
            [slow link](hosts.md#over-a-slow-link). They round the change since the last average, never the weights.
        outer: The [rule](method.md#outer-rules) that is applied after each average. It may also be a function that
            takes a list of parameters and returns [an optimizer](method.md#an-outer-optimizer-of-your-own).
        easgd_alpha: In `cpu_async`, a rank normally adds the steps that it took while waiting to the average that
            arrives. With this option, it moves this share of the way towards the average instead.
        outer_lr: The learning rate of the outer rule. By default it is 0.7 for `"nesterov"` and 1.0 for `"slowmo"`.
            The other rules have none.
        outer_momentum: The momentum of those two rules. By default it is 0.9 for `"nesterov"` and 0.4 for `"slowmo"`.
    """

    gamma: float = 1.0
    wire_dtype: str = "float32"
    outer: str | OuterFactory = "auto"
    easgd_alpha: float | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        _read(self)
        for name in ("outer_lr", "outer_momentum"):
            if getattr(self, name) is not None and self.outer not in _RULES_WITH_VELOCITY:
                other = "an optimizer of your own" if callable(self.outer) else f'"{self.outer}"'
                rules = " or ".join(f'"{rule}"' for rule in _RULES_WITH_VELOCITY)
                raise _refuse(self, name, f"it with outer={rules}, not with {other}")


@dataclass(frozen=True)
class Resilience:
    """Sets when a rank counts as lost, when the run gives up, and in what the ranks may differ.

    Args:
        heartbeat_timeout: For how many seconds a host may be silent, or a process frozen, before it counts as lost.
        stall_timeout: How many seconds a step may take, or a waiting rank may fail to respond, before the run saves and
            ends. By default it is ten heartbeat timeouts, and at least 300. A rank's first three steps, and its work
            outside the batches, may take ten times as long.
        min_ranks: With fewer ranks than this, a run does not start, or it saves and ends.
        max_failures: If more ranks than this die in one `fit`, the run saves and ends.
        save_path: Where a run that cannot go on is saved. By default that is `shutdown.ckpt` in the run's folder. The
            file is written through your `CheckpointIO`.
        may_differ: What [may differ](hosts.md#what-must-be-alike) between the ranks, and between a saved fit and the
            one that resumes it.
        allow_data_loss: Whether to go on when ranks come or go, although samples of
            [a rank's own stream](streams.md#streams-that-stay-with-their-ranks) are then skipped or repeated.
    """

    heartbeat_timeout: float = 30.0
    stall_timeout: float | None = None
    min_ranks: int = 1
    max_failures: int | None = None
    save_path: str | os.PathLike[str] | None = None
    may_differ: Sequence[str] = ()
    allow_data_loss: bool = False

    def __post_init__(self) -> None:
        _read(self)


def _as_group(kind: type[_Group], value: object) -> _Group:
    if is_none(value):
        return kind()
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{kind.__name__.lower()}={quoted(value)} is not valid: pass {kind.__name__}(...) or a mapping."
        )
    names = [option.name for option in fields(kind)]
    for key in value:
        if key not in names:
            raise ValueError(f"{kind.__name__} has no option {quoted(key)}. {suggest(key, names)}")
    return kind(**value)


def plain_groups(
    pacing: object = None, averaging: object = None, resilience: object = None
) -> dict[str, dict[str, object]]:
    """Each group, be it an object, a mapping or None, as a dict of plain values."""
    return {
        "pacing": dict(vars(_as_group(Pacing, pacing))),
        "averaging": dict(vars(_as_group(Averaging, averaging))),
        "resilience": dict(vars(_as_group(Resilience, resilience))),
    }


@dataclass(frozen=True)
class OuterRule:
    """What is done with the mean step, with every default resolved."""

    name: str = "mean"
    lr: float = 1.0
    momentum: float = 0.0

    @property
    def has_momentum(self) -> bool:
        return self.name in _RULES_WITH_VELOCITY


def micro_batches(given: object) -> tuple[int | None, ...]:
    """One entry for all ranks, or one for each. None leaves a rank's batches whole."""
    try:
        return MICRO_BATCH.read(given if isinstance(given, Iterable) else [given])
    except ValueError:
        raise ValueError(f"micro_batch={quoted(given)} is not valid: use {MICRO_BATCH}, or None.") from None


def heartbeat_interval(timeout: float) -> float:
    return min(1.0, timeout / 5)


@dataclass(frozen=True)
class Settings:
    """A mode with its options, checked against each other."""

    mode: str = "cpu_cadence"
    pacing: Pacing = field(default_factory=Pacing)
    averaging: Averaging = field(default_factory=Averaging)
    resilience: Resilience = field(default_factory=Resilience)

    @classmethod
    def parse(cls, mode: str, pacing: object = None, averaging: object = None, resilience: object = None) -> "Settings":
        return cls(mode, _as_group(Pacing, pacing), _as_group(Averaging, averaging), _as_group(Resilience, resilience))

    def __post_init__(self) -> None:
        if self.mode == "nccl_async":
            raise ValueError(
                'mode="nccl_async" does not exist: an NCCL reduce holds every rank until it ends. '
                'Use "cpu_async" or "nccl_cadence".'
            )
        if self.mode not in MODES:
            raise ValueError(f"mode={quoted(self.mode)} does not exist. {suggest(self.mode, MODES)}")
        pacing = self.pacing
        averaging = self.averaging
        misplaced = (
            (not self.asynchronous and pacing.max_overshoot is not None, pacing, "max_overshoot", "cpu_async"),
            (not self.asynchronous and averaging.easgd_alpha is not None, averaging, "easgd_alpha", "cpu_async"),
            (self.sync and pacing.window not in (None, 1), pacing, "window", "cpu_cadence"),
            (self.sync and pacing.ratios is not None and not self.slices, pacing, "ratios", "cpu_cadence"),
            (self.sync and pacing.deal == "batches", pacing, "deal", "cpu_cadence"),
            (self.nccl and averaging.wire_dtype != "float32", averaging, "wire_dtype", "cpu_cadence"),
        )
        for wrong, group, name, fitting in misplaced:
            if wrong:
                raise ValueError(
                    f'{_shown(group, name)} has no effect in mode="{self.mode}". Leave it out, or use mode="{fitting}".'
                )

    @property
    def sync(self) -> bool:
        return self.mode.endswith("_sync")

    @property
    def slices(self) -> bool:
        """Whether each rank steps on a slice of DDP's global batch."""
        return self.pacing.deal == "samples"

    @property
    def nccl(self) -> bool:
        return self.mode.startswith("nccl")

    @property
    def asynchronous(self) -> bool:
        return self.mode == "cpu_async"

    @property
    def stall_timeout(self) -> float:
        return self.resilience.stall_timeout or max(300.0, 10 * self.resilience.heartbeat_timeout)

    def split_outer(self) -> tuple["Settings", OuterFactory | None]:
        """An outer optimizer is the ranks' to step. The coordinator gets settings by which it takes the plain mean."""
        outer = self.averaging.outer
        if not callable(outer):
            return self, None
        return replace(self, averaging=replace(self.averaging, outer="mean")), outer

    def extrapolates(self, *, adaptive: bool) -> bool:
        """In the sync modes that only restores the step's length, and plain SGD must end where it does under DDP."""
        outer = self.averaging.outer
        return outer == "extrapolate" or (outer == "auto" and (adaptive or not self.sync))

    @property
    def outer(self) -> OuterRule:
        """The rule for the average. Extrapolation moves only the ranks' start."""
        averaging = self.averaging
        if callable(averaging.outer) or averaging.outer in ("auto", "extrapolate"):
            return OuterRule()
        lr, momentum = _RULES_WITH_VELOCITY.get(averaging.outer, (1.0, 0.0))
        if averaging.outer_momentum is not None:
            momentum = averaging.outer_momentum
        return OuterRule(averaging.outer, averaging.outer_lr or lr, momentum)
