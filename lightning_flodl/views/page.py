"""Renders a run as one page of HTML and SVG, with no script and no outside asset."""

from collections.abc import Iterable, Sequence
from html import escape

from . import drawing, text
from .advice import advise
from .figures import Figures, Live, figures, throughput
from .history import LOSS, WHOLE_CALLS, Call, History
from .slices import merged

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
MOST_RANKS = 512
# Once the last calls have this much of the page, the others get a line each.
ENOUGH_BYTES = 2**21
_STYLE = """
body{font:15px/1.45 system-ui,sans-serif;margin:24px auto;max-width:980px;padding:0 12px;color:#1c2430;background:#fff;
overflow-wrap:anywhere}
h1{font-size:20px;margin:0}h2{font-size:17px;margin:18px 0 0}h3{font-size:15px;margin:20px 0 6px}
section+section{border-top:1px solid #ccd3dc;margin-top:28px}small,dt{color:#5b6675;font-weight:400}a{color:#2f6fb5}
.advice,.error{background:#eef4fb;border-left:4px solid #2f6fb5;padding:10px 14px;margin:12px 0}
.error{background:#fcefee;border-color:#c8372d;white-space:pre-wrap;font:13px/1.4 ui-monospace,monospace}
dl{display:grid;grid-template-columns:max-content 1fr;gap:2px 16px;margin:12px 0}dd{margin:0}
.figure{display:grid;grid-template-columns:min(150px,26%) minmax(0,1fr);column-gap:8px;font-size:12px;color:#5b6675}
.figure>svg{width:100%;overflow:visible}.axis{grid-column:2;display:flex;justify-content:space-between}
.labels span{display:block;height:26px;line-height:21px;white-space:nowrap;overflow:hidden;text-overflow:ellipsis}
.chart{grid-template-columns:56px minmax(0,1fr)}.chart>svg{border-bottom:1px solid #ccd3dc}
.chart .labels{display:flex;flex-direction:column;justify-content:space-between;text-align:right}
.chart .labels span{height:auto;line-height:1}text{fill:#fff}
.line,.dots{fill:none;stroke:#2f6fb5;stroke-width:1.5;vector-effect:non-scaling-stroke}
.dots{stroke-width:5;stroke-linecap:round}
.compute{--c:#2f6fb5}.loading{--c:#7cc4e8}.averaging{--c:#d9622b}.waiting{--c:#f5c04a}.evaluation{--c:#3f9d6b}
.checkpoint{--c:#9a62b8}.epoch{--c:#6b7787}.start{--c:#d5dae1}.other{--c:#a9b2be}.timeline path{fill:var(--c)}
.keys{display:flex;flex-wrap:wrap;gap:0 16px;margin:0 0 8px;padding:0;list-style:none;font-size:13px}
.keys i{display:inline-block;width:10px;height:10px;margin-right:5px;background:var(--c)}
line{stroke:#c8372d;stroke-width:2}.left{stroke:#1c2430}.join{stroke:#2c8a4b}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(340px,100%),1fr));gap:0 24px}
table{border-collapse:collapse;margin:10px 0}td,th{padding:3px 18px 3px 0;text-align:left;vertical-align:top}
td,th{white-space:nowrap}
.ranks td:nth-child(2),td[title=device],.calls td:last-child,.calls td:nth-child(2){white-space:normal}
.events{padding-left:20px}.events li{white-space:pre-wrap}
@media(max-width:700px){.wide,tr:first-child{display:none}table,tbody{display:block}
tr{display:flex;flex-wrap:wrap;gap:0 14px;padding:6px 0;border-top:1px solid #e3e7ec}td{padding:0}td:empty{display:none}
td::before{content:attr(title) " ";color:#5b6675;font-size:13px}}
"""


def _table(kind: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML. On a narrow screen each shows its own title."""
    lines = ["".join(f"<th>{title}</th>" for title in header)]
    lines += ["".join(f'<td title="{t}">{cell}</td>' for t, cell in zip(header, row, strict=True)) for row in rows]
    return f'<table class="{kind}">{"".join(f"<tr>{line}</tr>" for line in lines)}</table>'


def _ending(call: Call, *, running: bool) -> str:
    if call.is_over:
        return "finished" if call.finished else "did not finish"
    return call.doing or "running" if running else "no end is recorded"


def _time(call: Call, shown: Figures) -> str:
    spent = shown["activities"]
    keys = "".join(
        f'<li><i class="{drawing.CLASSES.get(activity, "other")}"></i>'
        f"{escape(activity)} {text.duration(spent[activity])}</li>"
        for activity, _ in text.shares(spent)
    )
    recent = [*call.recent]
    if not recent[0].start:
        drawn = drawing.timeline(call, recent, "whole")
    else:
        drawn = drawing.timeline(call, call.slices, "whole")
        drawn += (
            f"<h3>Its last {text.duration(call.end - recent[0].start)}</h3>{drawing.timeline(call, recent, 'recent')}"
        )
    return f'<h3>Timeline</h3><ul class="keys">{keys}</ul>{drawn}'


def _charts(call: Call) -> str:
    losses = {f"Validation: {name[:80]}": each for name, each in call.losses.items()}
    titled = {title: each for title, each in call.series.items() if title == LOSS} | losses | call.series
    return f'<div class="charts">{"".join(drawing.chart(call, *each) for each in titled.items())}</div>'


def _quoted(words: str, *, live: bool) -> str:
    """Escape a text, of which a live page gets only the first line.

    Tracebacks can quote the user's data, and a live page travels unencrypted.
    """
    return escape(words.partition("\n")[0] if live else words)


def _events(call: Call, *, live: bool) -> str:
    items = [
        f"<li>{each['time']:.1f} s: {_quoted(each['text'], live=live or each['text'] == call.error)}</li>"
        for each in call.events
    ]
    some = f" <small>the last {len(items)} of {call.all_events}</small>" if call.all_events > len(items) else ""
    return f'<h3>Events{some}</h3><ul class="events">{"".join(items)}</ul>' if items else ""


def _section(call: Call, now: Live | None, *, live: bool) -> str:
    shown = figures(call, now)
    last = call.last
    advice = advise(call, now)
    about = [_ending(call, running=now is not None), *([call.settings.mode] if call.settings else [])]
    about += [f"deal {call.deal}"] if call.deal != "batches" and call.kind == "fit" else []
    about += [f"epoch {last['epoch']}", f"step {last['global_step']}", f"window {last['window']}"] if last else []
    facts = [*text.facts(shown), *([("--set", " ".join(call.overrides))] if call.overrides else [])]
    header, *ranks = ([escape(cell[:80]) for cell in row] for row in text.table(shown)[: 1 + MOST_RANKS])
    parts = [
        f"<h2>{call.number}. {escape(_kind(call))} <small>{escape(' · '.join(about))}</small></h2>",
        f'<p class="error">{_quoted(call.error, live=live)}</p>' if call.error else "",
        f'<p class="advice">{escape(advice)}</p>' if advice else "",
        f"<dl>{''.join(f'<dt>{escape(label)}</dt><dd>{escape(fact)}</dd>' for label, fact in facts)}</dl>",
        _table("ranks", header, ranks) if ranks else "",
        _time(call, shown) if call.recent and call.cohort else "",
        _charts(call) if call.last else "",
        _events(call, live=live),
    ]
    return f'<section id="call{call.number}">{"".join(parts)}</section>'


def _kind(call: Call) -> str:
    return call.kind or ("fit" if call.last else "the run's start")


def _listed(call: Call, *, linked: bool, running: bool, live: bool) -> list[str]:
    whole = merged(call.slices)
    name = f"{call.number}. {escape(_kind(call))}"
    speedup = throughput(whole).speedup
    cause = "" if live else call.error.rpartition("\n")[2][:160]
    return [
        f'<a href="#call{call.number}">{name}</a>' if linked else name,
        text.duration(call.end),
        str(whole.windows or ""),
        f"{speedup:.2f} times" if speedup else "",
        escape(_ending(call, running=running) + (f": {cause}" if cause else "")),
    ]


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


def render(run: str, history: History, *, phase: str = "", now: Live | None = None, awaited: str = "") -> str:
    """Render the page of a run.

    With a `phase` the page is live: it reloads itself, and starts with the last call, of which `now` tells more.
    `awaited` says whom the run waits for before it can train.
    """
    calls = [*history.calls]
    live = bool(phase)
    running = {call: now for call in calls[-1:] if not call.is_over}
    sections = {}
    size = 0
    for call in reversed(calls[-WHOLE_CALLS:]):
        if size < ENOUGH_BYTES:
            sections[call] = _section(call, running.get(call), live=live)
            size += len(sections[call].encode(errors="replace"))
    body = f"<h1>{escape(run)} <small>{phase}</small></h1>"
    body += f'<p class="advice">The run is waiting for {escape(awaited)}.</p>' if awaited else ""
    if len(calls) > 1:
        lines = [_listed(call, linked=call in sections, running=bool(running.get(call)), live=live) for call in calls]
        body += f"<p>{calls[0].number - 1} earlier calls are left out.</p>" if calls[0].number > 1 else ""
        body += _table("calls", ("call", "time", "windows", "against the fastest rank", "end"), lines)
    body += "".join(sections.values() if live else reversed(sections.values())) or "<p>Training has not begun.</p>"
    return _document(run, body, live=live)
