"""Draws the page's timelines and charts. Shapes stretch to any width, and text is HTML, which keeps its size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from html import escape

from .history import Call
from .series import Series
from .slices import IN_WINDOW, Slice, coarser
from .text import duration

# Each activity's class in the page's style.
CLASSES = {activity: activity for activity in (*IN_WINDOW, "checkpoint", "other")} | {
    **dict.fromkeys(("validation", "test", "prediction"), "evaluation"),
    **dict.fromkeys(("start-up", "ending"), "start"),
    "epoch change": "epoch",
}
MOST_LANES = 32
MOST_CELLS = 1200
_WIDTH = 1000
_LANE = 26
_BAR = 21
_CHART = 110
_MARKED = ("death", "left", "join", "rejected", "abort")
# A bar shows its steps if it has this much of the width for each digit: on a wide screen, and on any.
_WIDE_DIGIT = 0.014
_NARROW_DIGIT = 0.04


def _marks(call: Call, start: float, end: float) -> str:
    marked = [each for each in call.events if each["kind"] in _MARKED and start <= each["time"] <= end]
    places = [f"{100 * (each['time'] - start) / max(end - start, 1e-9):.2f}%" for each in marked]
    lines = zip(marked, places, strict=True)
    return "".join(f'<line class="{each["kind"]}" x1="{x}" x2="{x}" y2="100%"/>' for each, x in lines)


def _figure(labels: Iterable[str], height: int, shapes: str, over: str, start: float, end: float) -> str:
    return (
        f'<div class="labels">{"".join(f"<span>{label}</span>" for label in labels)}</div>'
        f'<svg role="img" height="{height}"><svg viewBox="0 0 {_WIDTH} {height}" preserveAspectRatio="none">{shapes}'
        f'</svg>{over}</svg><div class="axis"><span>{duration(start)}</span><span>{duration(end)}</span></div>'
    )


def _boxes(parts: Sequence[tuple[str, float]], left: float, width: float, top: int, stacked: bool) -> dict[str, str]:
    """One window's parts follow each other. Those of several have no order, and are stacked by their shares."""
    boxes = {}
    before = 0.0
    total = sum(seconds for _, seconds in parts)
    for activity, seconds in parts:
        if (share := seconds / total if total else 0.0) > 0.002:
            x, y = (left, top + _BAR * (1 - before - share)) if stacked else (left + width * before, top)
            w, h = (width, _BAR * share) if stacked else (width * share, _BAR)
            boxes[activity] = f"M{x:.1f} {y:.1f}h{w:.2f}v{h:.1f}h{-w:.2f}z"
        before += share
    return boxes


def timeline(call: Call, pieces: Sequence[Slice], kind: str) -> str:
    """Draw a row for each rank. A rank that took part in none of a slice's windows has a gap there."""
    start = pieces[0].start
    end = pieces[-1].end
    seen = {member for piece in pieces for members in piece.work for member in members} | set(call.cohort)
    lanes = sorted(seen, key=lambda member: (member not in call.cohort, call.members[member].rank))[:MOST_LANES]
    if len(lanes) * len(pieces) > MOST_CELLS:
        pieces = coarser(pieces, (end - start) * len(lanes) / MOST_CELLS)
    scale = 1 / max(end - start, 1e-9)
    paths = defaultdict(list)
    counts = []
    there = set(next((members for piece in pieces for members in piece.work), lanes))
    for piece in pieces:
        left = (piece.start - start) * scale
        width = (piece.end - piece.start) * scale
        works = piece.by_member()
        there = set(works) or there
        for lane, member in ((lane, member) for lane, member in enumerate(lanes) if member in there):
            work = works.get(member)
            top = lane * _LANE
            parts = [*zip(IN_WINDOW, work or (), strict=False), *piece.pauses.items()]
            for activity, box in _boxes(parts, _WIDTH * left, _WIDTH * width, top, piece.pieces > 1).items():
                paths[CLASSES.get(activity, "other")].append(box)
            steps = str(round(work.steps)) if work and work.steps and piece.pieces == 1 else ""
            if work and steps and (room := work.compute * scale / len(steps)) > _WIDE_DIGIT:
                wide = "" if room > _NARROW_DIGIT else ' class="wide"'
                counts.append(f'<text{wide} x="{100 * left:.2f}%" dx="3" y="{top + 15}">{steps}</text>')
    shapes = "".join(f'<path class="{name}" d="{"".join(boxes)}"/>' for name, boxes in paths.items())
    ranks = {member: f"rank {call.members[member].rank}" for member in lanes if member in call.cohort}
    labels = [f"{ranks.get(member, 'gone')} · {escape(call.members[member].host[:40])}" for member in lanes]
    drawn = _figure(labels, len(lanes) * _LANE, shapes, "".join(counts) + _marks(call, start, end), start, end)
    more = f"<small>and {len(seen) - len(lanes)} more ranks</small>" if len(seen) > len(lanes) else ""
    return f'<div class="figure timeline {kind}">{drawn}</div>{more}'


def chart(call: Call, title: str, series: Series) -> str:
    """Draw a series over the time of the whole call, so that all charts have the timeline's axis."""
    if not (points := series.points()):
        return ""
    low = min(0.0, *(value for _, value in points))
    high = max(0.0, *(value for _, value in points))
    across = _WIDTH / max(call.end, 1e-9)
    up = (_CHART - 10) / ((high - low) or 1.0)
    places = [f"{time * across:.1f} {_CHART - 5 - (value - low) * up:.1f}" for time, value in points]
    dots = f'<path class="dots" d="{"".join(f"M{place}h0" for place in places)}"/>' if len(places) <= 40 else ""
    shapes = f'<path class="line" d="M{" ".join(places)}"/>{dots}'
    drawn = _figure((f"{high:.3g}", f"{low:.3g}"), _CHART, shapes, _marks(call, 0.0, call.end), 0.0, call.end)
    heading = f"<h3>{escape(title)} <small>last {series.last:.4g}</small></h3>"
    return f'<div>{heading}<div class="figure chart">{drawn}</div></div>'
