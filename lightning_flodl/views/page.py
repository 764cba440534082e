"""A run as one page of HTML and SVG, with no script and no outside asset."""

from collections.abc import Callable, Sequence
from html import escape

from .advice import advise
from .record import Row, Totals

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
TIMELINE_BARS = 4000
TIMELINE_WINDOWS = 60
CHART_POINTS = 400
_WIDTH, _LEFT, _LANE = 960, 150, 26
_MARKED = ("death", "left", "join", "rejected")
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;margin:24px auto;max-width:980px;padding:0 12px;color:#1c2430;background:#fff}
h1{font-size:20px;margin:0}h2{font-size:15px;margin:22px 0 6px}small{color:#5b6675;font-weight:400}
#advice{background:#eef4fb;border-left:4px solid #2f6fb5;padding:10px 14px;margin:14px 0}
svg{width:100%;display:block}text{font-size:12px;fill:#5b6675}
.compute{fill:#2f6fb5}.wait{fill:#f0a23b}.line{fill:none;stroke:#2f6fb5;stroke-width:1.5}.axis{stroke:#ccd3dc}
.death,.rejected{stroke:#c8372d;stroke-width:2}.left{stroke:#5b6675;stroke-width:2}.join{stroke:#2c8a4b;stroke-width:2}
.count{fill:#fff}.key{display:inline-block;width:10px;height:10px;margin:0 4px 0 10px}
.charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(340px,1fr));gap:0 24px}
table{border-collapse:collapse}td,th{padding:3px 22px 3px 0;text-align:left}li{white-space:pre-wrap}
"""


def _marks(events: Sequence[Row], start: float, end: float, x: Callable[[float], float], height: int) -> str:
    return "".join(
        f'<line class="{event["kind"]}" x1="{x(event["time"]):.1f}" x2="{x(event["time"]):.1f}" y2="{height}">'
        f"<title>{escape(event['text'])}</title></line>"
        for event in events
        if event["kind"] in _MARKED and start <= event["time"] <= end
    )


def _timeline(rows: Sequence[Row], events: Sequence[Row]) -> str:
    lanes = Totals(rows).ranks
    start, end = rows[0]["time"] - rows[0]["seconds"], rows[-1]["time"]
    scale = (_WIDTH - _LEFT) / max(end - start, 1e-9)
    top = {member: lane * _LANE for lane, member in enumerate(lanes)}
    height = len(lanes) * _LANE
    parts = []
    for member, totals in lanes.items():
        label = f"rank {totals.rank}" if totals.present else "gone"
        parts.append(f'<text y="{top[member] + 15}">{label} · {escape(totals.host[:14])}</text>')
    for row in rows:
        left = _LEFT + (row["time"] - row["seconds"] - start) * scale
        for rank, member in enumerate(row["members"]):
            waiting = min(row["wait_seconds"][rank], row["seconds"]) * scale
            busy = row["seconds"] * scale - waiting
            box = f'y="{top[member]}" height="{_LANE - 5}"'
            parts.append(
                f'<rect class="compute" x="{left:.1f}" width="{busy:.1f}" {box}>'
                f"<title>window {int(row['window'])}: {int(row['steps'][rank])} steps</title></rect>"
                f'<rect class="wait" x="{left + busy:.1f}" width="{waiting:.1f}" {box}/>'
            )
            if busy > 24:
                parts.append(
                    f'<text class="count" x="{left + 4:.1f}" y="{top[member] + 15}">{int(row["steps"][rank])}</text>'
                )
    parts.append(_marks(events, start, end, lambda time: _LEFT + (time - start) * scale, height))
    parts.append(f'<text x="{_LEFT}" y="{height + 12}">{start:.1f} s</text>')
    parts.append(f'<text x="{_WIDTH}" y="{height + 12}" text-anchor="end">{end:.1f} s</text>')
    return f'<svg id="timeline" role="img" viewBox="0 0 {_WIDTH} {height + 18}">{"".join(parts)}</svg>'


def _chart(title: str, rows: Sequence[Row], events: Sequence[Row], value: Callable[[Row], float | None]) -> str:
    thinned = rows[:: -(-len(rows) // CHART_POINTS)]
    points: list[tuple[float, float]] = [(row["time"], y) for row in thinned if (y := value(row)) is not None]
    if not points:
        return ""
    start, end = points[0][0], points[-1][0]
    low, high = min(0.0, *(number for _, number in points)), max(number for _, number in points)

    def x(time: float) -> float:
        return 56 + 410 * (time - start) / max(end - start, 1e-9)

    path = " ".join(f"{x(t):.1f},{110 - 102 * (number - low) / max(high - low, 1e-12):.1f}" for t, number in points)
    return (
        f'<div><h2>{title} <small>last {points[-1][1]:.4g}</small></h2><svg role="img" viewBox="0 0 470 128">'
        f'<line class="axis" x1="56" x2="466" y1="110" y2="110"/><polyline class="line" points="{path}"/>'
        f'{_marks(events, start, end, x, 110)}<text y="14">{high:.3g}</text><text y="112">{low:.3g}</text>'
        f'<text x="56" y="125">{start:.0f} s</text><text x="466" y="125" text-anchor="end">{end:.0f} s</text>'
        "</svg></div>"
    )


def _body(rows: Sequence[Row], events: Sequence[Row]) -> str:
    shown = rows[-max(1, min(TIMELINE_WINDOWS, TIMELINE_BARS // len(rows[-1]["members"]))) :]
    header, *lines = Totals(rows).table()
    table = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in line)}</tr>" for line in lines)
    charts = (
        _chart("Training loss", rows, events, lambda row: row["loss"]),
        _chart("Window size, in steps of the slowest rank", rows, events, lambda row: row["window_size"]),
        _chart("Reduce time, in ms", rows, events, lambda row: 1000 * row["reduce_seconds"]),
        _chart("Largest divergence", rows, events, lambda row: max(row["divergence"])),
    )
    return (
        f"<h2>Timeline <small>the last {len(shown)} windows, with each rank's steps"
        '<span class="key" style="background:#2f6fb5"></span>compute'
        '<span class="key" style="background:#f0a23b"></span>waiting</small></h2>'
        f"{_timeline(shown, events)}<h2>Shares <small>over {len(rows)} windows</small></h2>"
        f'<table id="shares"><tr>{"".join(f"<th>{cell}</th>" for cell in header)}</tr>{table}</table>'
        f'<div class="charts">{"".join(charts)}</div>'
    )


def _document(title: str, body: str, *, live: bool) -> str:
    refresh = '<meta http-equiv="refresh" content="2">' if live else ""
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8">{refresh}'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        f"<title>{escape(title)} · lightning-flodl</title><style>{_STYLE}</style>{body}</html>"
    )


def render_phase(phase: str) -> str:
    how = "To see more, open the link that <code>launch</code> printed, or give <code>status</code> the secret."
    return _document(phase, f"<h1>{phase}</h1><p>{how}</p>", live=True)


def render(run: str, rows: Sequence[Row], events: Sequence[Row], *, phase: str | None = None) -> str:
    """With a `phase` the page is live, and reloads itself."""
    facts = [phase] if phase else []
    if rows:
        facts += [f"epoch {int(rows[-1]['epoch'])}", f"step {int(rows[-1]['global_step'])}"]
    items = "".join(f"<li>{event['time']:.1f} s: {escape(event['text'])}</li>" for event in events)
    body = (
        f'<h1>{escape(run)} <small id="facts">{" · ".join(facts)}</small></h1>'
        f'<p id="advice">{escape(advise(rows))}</p>{_body(rows, events) if rows else ""}'
        + (f'<h2>Events</h2><ul id="events">{items}</ul>' if items else "")
    )
    return _document(run, body, live=bool(phase))
