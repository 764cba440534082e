"""Puts a call's figures into words and tables, for a terminal and for the page."""

from collections.abc import Mapping, Sequence

from .figures import Figures, RankFigures
from .record import as_text

_HEADER = ("rank", "host", "steps", "batch", "share", "steps/s", "waiting", "memory", "device", "this window")
_UNKNOWN = "-"
_NAME_LENGTH = 80
_MOST_LOST_HOSTS = 8
# Heartbeats bring the ranks' steps once a second, so a window that is shorter than this would seem to stand still.
_FOLLOWED_SECONDS = 2.0


def duration(seconds: float) -> str:
    if 0 < seconds < 0.095:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 99.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes:02} min" if hours else f"{seconds / 60:.{int(minutes < 10)}f} min"


def speed(steps_per_second: float | None) -> str:
    if not steps_per_second:
        return _UNKNOWN
    return f"{steps_per_second:.1f}" if steps_per_second >= 1 else f"{steps_per_second:.2g}"


def percent(share: float | None) -> str:
    return _UNKNOWN if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def memory(peak: int, capacity: int) -> str:
    return f"{peak / 2**30:.1f} of {capacity / 2**30:.1f} GiB"


def _planned_steps(figures: Figures) -> int:
    return sum(rank["window_steps_planned"] or 0 for rank in figures["ranks"])


def _shows_window(figures: Figures) -> bool:
    """Whether a window is under way that lasts long enough to be followed."""
    return _planned_steps(figures) > _FOLLOWED_SECONDS * (figures["steps_per_second"] or 0.0)


def _cells(rank: RankFigures, *, shows_window: bool) -> tuple[str, ...]:
    peak = rank["peak_memory"]
    capacity = rank["memory_capacity"]
    name = rank["device_name"]
    planned = rank["window_steps_planned"] if shows_window else None
    return (
        "gone" if rank["rank"] is None else str(rank["rank"]),
        rank["host"],
        _UNKNOWN if rank["waiting"] is None else str(rank["steps"]),
        f"{size:.2f}x" if (size := rank.get("batch_size")) else _UNKNOWN,
        percent(rank["share"]),
        speed(rank["steps_per_second"]),
        _UNKNOWN if rank["waiting"] is None else f"{duration(rank['wait_seconds'])} ({percent(rank['waiting'])})",
        memory(peak or 0, capacity) if capacity else _UNKNOWN,
        f"{name} ({rank['device']})" if name else _UNKNOWN,
        _UNKNOWN if planned is None else f"{rank['window_steps_taken']} of {planned}",
    )


def table(figures: Figures) -> list[tuple[str, ...]]:
    """A header and a row for each rank, without the columns in which nothing is known."""
    shows_window = _shows_window(figures)
    columns = zip(_HEADER, *(_cells(rank, shows_window=shows_window) for rank in figures["ranks"]), strict=True)
    return list(zip(*(column for column in columns if set(column[1:]) != {_UNKNOWN}), strict=True))


def shares(activities: Mapping[str, float]) -> list[tuple[str, float]]:
    """Each activity with its share of the time, the largest first."""
    total = sum(activities.values())
    return sorted(((activity, each / total) for activity, each in activities.items()), key=lambda pair: -pair[1])


def _losses(figures: Figures) -> str:
    losses = [] if figures["loss"] is None else [f"{figures['loss']:.4g} in training"]
    if not losses and figures["has_had_loss"]:
        losses.append("no finite value in training")
    for name, value in figures["evaluated"].items():
        losses.append(f"{name[:_NAME_LENGTH]} {'not finite' if value is None else f'{value:.4g}'}")
    return ", ".join(losses)


def _window(figures: Figures) -> str:
    if not _shows_window(figures):
        return ""
    taken = sum(rank["window_steps_taken"] or 0 for rank in figures["ranks"])
    return f"{taken} of {_planned_steps(figures)} steps taken towards the next average"


def _throughput(figures: Figures) -> str:
    if not (rate := figures["steps_per_second"]):
        return "not yet measured on these ranks" if _planned_steps(figures) else ""
    speedup = figures["speedup"]
    is_compared = speedup and sum(rank["share"] is not None for rank in figures["ranks"]) > 1
    return f"{speed(rate)} steps/s" + (f", {speedup:.2f} times the fastest rank alone" if is_compared else "")


def _time(figures: Figures) -> str:
    left = figures["seconds_left"]
    done = figures["done"]
    time = f"{duration(figures['seconds'])} taken"
    if left and figures["awaits_validation"]:
        time += f", about {duration(left)} left plus validations, of which none is timed yet"
    elif left is not None:
        time += f", about {duration(left)} left" if left else ", none left"
    elif figures["steps_per_second"] or done:
        time += ", unknown how much is left"
    return time + (f" ({percent(done)} done)" if done and left != 0 else "")


def _spent(figures: Figures) -> str:
    """The shares of the steady training, which the advice goes by. Until there is some, those of the whole call."""
    steady = figures["steady_activities"]
    parts = shares(steady or figures["activities"])
    spent = ", ".join(f"{activity} {percent(share)}" for activity, share in parts if share >= 0.005)
    return f"{spent} (of {duration(sum(steady.values()))} of steady training)" if steady else spent


def _lost_hosts(figures: Figures) -> list[str]:
    hosts = figures["lost_hosts"]
    lines = []
    for host in hosts[-_MOST_LOST_HOSTS:]:
        when = "before this call" if host["time"] is None else f"after {duration(host['time'])}"
        lines.append(f"{host['name'][:_NAME_LENGTH]}, {when}: {host['cause']}")
    if len(hosts) > len(lines):
        lines.append(f"and {len(hosts) - len(lines)} more before those")
    return lines


def facts(figures: Figures) -> list[tuple[str, str]]:
    """The lines below the table of ranks, each with its label. One that has nothing to say is left out."""
    lines = [
        *(("lost host", line) for line in _lost_hosts(figures)),
        ("window", _window(figures)),
        ("loss", _losses(figures)),
        ("throughput", _throughput(figures)),
        ("time", _time(figures)),
        ("spent on", _spent(figures)),
    ]
    return [(label, fact) for label, fact in lines if fact]


def summary(figures: Figures, advice: str) -> str:
    lines = [*facts(figures), *([("advice", advice)] if advice else [])]
    return f"{as_text(table(figures))}\n{as_text(lines)}" if figures["ranks"] else as_text(lines)


def start_line(mode: str, hosts: Sequence[str], folder: str, overrides: Sequence[str]) -> str:
    ranks = len(hosts)
    count = len(set(hosts))
    where = f"{ranks} rank{'s' * (ranks > 1)} on {count} host{'s' * (count > 1)}"
    options = "".join(f" --set {word}" for word in overrides)
    return as_text([[f"El Che: mode {mode}, {where}, run folder {folder}{',' * bool(options)}{options}"]])
