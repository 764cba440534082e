"""Puts a call's figures into words and tables, for a terminal and for the page."""

from collections.abc import Mapping, Sequence

from .figures import Figures, RankFigures
from .record import as_text

_HEADER = ("rank", "host", "steps", "batch", "share", "steps/s", "waiting", "memory", "device")
_UNKNOWN = "-"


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


def _cells(rank: RankFigures) -> tuple[str, ...]:
    peak = rank["peak_memory"]
    capacity = rank["memory_capacity"]
    name = rank["device_name"]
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
    )


def table(figures: Figures) -> list[tuple[str, ...]]:
    """A header and a row for each rank, without the columns in which nothing is known."""
    columns = zip(_HEADER, *map(_cells, figures["ranks"]), strict=True)
    return list(zip(*(column for column in columns if set(column[1:]) != {_UNKNOWN}), strict=True))


def shares(activities: Mapping[str, float]) -> list[tuple[str, float]]:
    """Each activity with its share of the time, the largest first."""
    total = sum(activities.values())
    return sorted(((activity, each / total) for activity, each in activities.items()), key=lambda pair: -pair[1])


def facts(figures: Figures) -> list[tuple[str, str]]:
    """The throughput and the time, each with its label."""
    lines = []
    left = figures["seconds_left"]
    done = figures["done"]
    if rate := figures["steps_per_second"]:
        speedup = figures["speedup"] if len(figures["ranks"]) > 1 else None
        against = f", {speedup:.2f} times the fastest rank alone" if speedup else ""
        lines.append(("throughput", f"{speed(rate)} steps/s{against}"))
    time = f"{duration(figures['seconds'])} taken"
    if left is not None:
        time += f", about {duration(left)} left" if left else ", none left"
    elif rate:
        time += ", unknown how much is left"
    return [*lines, ("time", time + (f" ({percent(done)} done)" if done and left != 0 else ""))]


def summary(figures: Figures, advice: str) -> str:
    spent = [f"{activity} {percent(share)}" for activity, share in shares(figures["activities"]) if share >= 0.005]
    lines = [*facts(figures), *([("spent on", ", ".join(spent))] if spent else []), ("advice", advice)]
    return f"{as_text(table(figures))}\n{as_text([line for line in lines if line[1]])}"


def start_line(mode: str, hosts: Sequence[str], folder: str, overrides: Sequence[str]) -> str:
    ranks = len(hosts)
    count = len(set(hosts))
    where = f"{ranks} rank{'s' * (ranks > 1)} on {count} host{'s' * (count > 1)}"
    options = "".join(f" --set {word}" for word in overrides)
    return as_text([[f"El Che: mode {mode}, {where}, run folder {folder}{',' * bool(options)}{options}"]])
