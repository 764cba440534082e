"""The strategy's options, validated once, when they are built."""

import difflib
import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import TypeVar

MODES = ("cpu_sync", "cpu_cadence", "cpu_async", "nccl_sync", "nccl_cadence")
OUTER_RULES = ("auto", "extrapolate", "mean", "restore", "nesterov", "slowmo")
_MOMENTUM_DEFAULTS = {"nesterov": (0.7, 0.9), "slowmo": (1.0, 0.4)}
_Group = TypeVar("_Group", "Pacing", "Averaging", "Resilience")


def suggest(word: object, known: Iterable[str]) -> str:
    """The fix for a word that is not among the known ones."""
    names = list(known)
    close = difflib.get_close_matches(str(word), names, n=1)
    return (f'Did you mean "{close[0]}"? ' if close else "") + f"Choose from: {', '.join(names)}."


def _refuse(group: object, name: str, wanted: str) -> ValueError:
    return ValueError(f"{type(group).__name__}({name}={getattr(group, name)!r}) is not valid: use {wanted}.")


def _whole(group: object, name: str, least: int, *, optional: bool = False) -> None:
    value = getattr(group, name)
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise _refuse(group, name, f"a whole number of at least {least}" + (", or None" if optional else ""))
    object.__setattr__(group, name, int(value))


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _number(group: object, name: str, interval: str, *, optional: bool = False) -> None:
    """Check against an interval written as in mathematics, such as "(0, 1]"."""
    value = getattr(group, name)
    if value is None and optional:
        return
    low, high = (float(end) for end in interval[1:-1].split(","))
    closed = [end for end, bracket in ((low, interval[0]), (high, interval[-1])) if bracket in "[]"]
    if not _is_number(value) or not (low < value < high or value in closed):
        raise _refuse(group, name, f"a number in {interval}" + (", or None" if optional else ""))
    object.__setattr__(group, name, float(value))


@dataclass(frozen=True)
class Pacing:
    """How long a window is, and how it is shared out."""

    window: int | None = None
    min_window: int = 1
    max_window: int = 1000
    overhead_target: float = 0.05
    ratios: Sequence[float] | None = None
    max_batch_diff: int | None = None
    max_overshoot: int | None = None
    align_every: int | None = None
    share_evaluation: bool | None = None

    def __post_init__(self) -> None:
        _whole(self, "window", 1, optional=True)
        _whole(self, "min_window", 1)
        _whole(self, "max_window", self.min_window)
        _number(self, "overhead_target", "(0, 1)")
        _whole(self, "max_batch_diff", 0, optional=True)
        _whole(self, "max_overshoot", 0, optional=True)
        _whole(self, "align_every", 1, optional=True)
        if not isinstance(self.share_evaluation, bool | None):
            raise _refuse(self, "share_evaluation", "True, False or None")
        if self.window is not None and not self.min_window <= self.window <= self.max_window:
            raise _refuse(self, "window", f"one from min_window={self.min_window} to max_window={self.max_window}")
        if self.ratios is not None:
            shares = tuple(self.ratios) if isinstance(self.ratios, Iterable) else ()
            if isinstance(self.ratios, Mapping) or not shares or not all(_is_number(s) and s > 0 for s in shares):
                raise _refuse(self, "ratios", "one positive number per rank, such as [2.5, 1], or None")
            object.__setattr__(self, "ratios", tuple(float(share) for share in shares))


@dataclass(frozen=True)
class Averaging:
    """How the ranks' parameters become one model."""

    gamma: float = 1.0
    wire_dtype: str = "float32"
    outer: str = "auto"
    easgd_alpha: float | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None

    def __post_init__(self) -> None:
        _number(self, "gamma", "[-8, 8]")
        _number(self, "easgd_alpha", "(0, 1]", optional=True)
        _number(self, "outer_lr", "(0, inf)", optional=True)
        _number(self, "outer_momentum", "[0, 1)", optional=True)
        if self.wire_dtype not in ("float32", "bfloat16", "int8", "int4"):
            raise _refuse(self, "wire_dtype", '"float32", "bfloat16", "int8" or "int4"')
        if self.outer not in OUTER_RULES:
            raise ValueError(f"Averaging(outer={self.outer!r}) does not exist. {suggest(self.outer, OUTER_RULES)}")
        for name in ("outer_lr", "outer_momentum"):
            if getattr(self, name) is not None and self.outer not in _MOMENTUM_DEFAULTS:
                raise _refuse(self, name, f'it with outer="nesterov" or "slowmo", not with "{self.outer}"')


@dataclass(frozen=True)
class Resilience:
    """When a rank counts as lost, when the run gives up, and in what ranks may differ."""

    heartbeat_timeout: float = 30.0
    stall_timeout: float | None = None
    min_ranks: int = 1
    max_failures: int | None = None
    save_path: str | os.PathLike[str] | None = None
    may_differ: Sequence[str] = ()
    allow_data_loss: bool = False

    def __post_init__(self) -> None:
        _number(self, "heartbeat_timeout", "(0, inf)")
        _number(self, "stall_timeout", "(0, inf)", optional=True)
        _whole(self, "min_ranks", 1)
        _whole(self, "max_failures", 0, optional=True)
        if not isinstance(self.allow_data_loss, bool):
            raise _refuse(self, "allow_data_loss", "True or False")
        given = (self.may_differ,) if isinstance(self.may_differ, str) else self.may_differ
        if not isinstance(given, Collection) or not all(isinstance(name, str) for name in given):
            raise _refuse(self, "may_differ", 'the names of hyperparameters, or "samples", such as ["lr"]')
        object.__setattr__(self, "may_differ", tuple(given))
        if self.save_path is not None:
            if not isinstance(self.save_path, (str, os.PathLike)) or not os.fspath(self.save_path):
                raise _refuse(self, "save_path", "the path of a file, or None")
            object.__setattr__(self, "save_path", os.fspath(self.save_path))


def _as_group(kind: type[_Group], value: object) -> _Group:
    if value is None:
        return kind()
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{kind.__name__.lower()}={value!r} is not valid: pass {kind.__name__}(...) or a mapping.")
    names = [option.name for option in fields(kind)]
    for key in value:
        if key not in names:
            raise ValueError(f"{kind.__name__} has no option {key!r}. {suggest(key, names)}")
    return kind(**value)


@dataclass(frozen=True)
class OuterRule:
    """What is done with the mean step, with every default resolved."""

    name: str = "mean"
    lr: float = 1.0
    momentum: float = 0.0

    @property
    def has_momentum(self) -> bool:
        return self.name in _MOMENTUM_DEFAULTS


def micro_batches(given: object) -> tuple[int | None, ...]:
    """One entry for all ranks, or one for each. None leaves a rank's batches whole."""
    sizes = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | Mapping) else (given,)
    whole = [each for each in sizes if isinstance(each, Integral) and not isinstance(each, bool) and int(each) > 0]
    if not sizes or len(whole) + sizes.count(None) < len(sizes):
        raise ValueError(
            f"micro_batch={given!r} is not valid: use a whole number of at least 1, None, or a list with one of "
            "these per rank, such as [None, 4]."
        )
    return tuple(None if each is None else int(each) for each in sizes)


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
            raise ValueError(f"mode={self.mode!r} does not exist. {suggest(self.mode, MODES)}")
        pacing, averaging = self.pacing, self.averaging
        misplaced = (
            (not self.asynchronous and pacing.max_overshoot is not None, pacing, "max_overshoot", "cpu_async"),
            (not self.asynchronous and averaging.easgd_alpha is not None, averaging, "easgd_alpha", "cpu_async"),
            (self.sync and pacing.window not in (None, 1), pacing, "window", "cpu_cadence"),
            (self.sync and pacing.ratios is not None, pacing, "ratios", "cpu_cadence"),
            (self.nccl and averaging.wire_dtype != "float32", averaging, "wire_dtype", "cpu_cadence"),
        )
        for wrong, group, name, fitting in misplaced:
            if wrong:
                raise ValueError(
                    f"{type(group).__name__}({name}={getattr(group, name)!r}) has no effect in "
                    f'mode="{self.mode}". Leave it out, or use mode="{fitting}".'
                )

    @property
    def sync(self) -> bool:
        return self.mode.endswith("_sync")

    @property
    def nccl(self) -> bool:
        return self.mode.startswith("nccl")

    @property
    def asynchronous(self) -> bool:
        return self.mode == "cpu_async"

    @property
    def stall_timeout(self) -> float:
        return self.resilience.stall_timeout or max(300.0, 10 * self.resilience.heartbeat_timeout)

    def extrapolates(self, *, adaptive: bool) -> bool:
        """In the sync modes that only restores the step's length, and plain SGD must end where it does under DDP."""
        outer = self.averaging.outer
        return outer == "extrapolate" or (outer == "auto" and (adaptive or not self.sync))

    @property
    def outer(self) -> OuterRule:
        """The rule for the average. Extrapolation moves only the ranks' start."""
        averaging = self.averaging
        if averaging.outer in ("auto", "extrapolate"):
            return OuterRule()
        lr, momentum = _MOMENTUM_DEFAULTS.get(averaging.outer, (1.0, 0.0))
        if averaging.outer_momentum is not None:
            momentum = averaging.outer_momentum
        return OuterRule(averaging.outer, averaging.outer_lr or lr, momentum)
