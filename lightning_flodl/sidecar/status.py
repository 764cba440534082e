"""Serves read-only HTTP on the coordinator's port: the run's state as JSON, and the live page."""

import hmac
import json
import secrets
import time
from dataclasses import replace

from ..core.coordinator import Coordinator
from ..core.version import RECORD_FORMAT, __version__
from ..views import page, text
from ..views.advice import advise
from ..views.figures import Live, figures
from ..views.history import Call, Member
from ..views.record import Row, as_text
from ..wire.output import encoded
from .records import Records

# However many ask, a page is built at most this often.
FRESH_SECONDS = 1.0
_STATE_SECONDS = 0.2
_FROM_LAST_WINDOW = ("window", "epoch", "global_step", "window_size", "reduce_seconds")


def _response(status: str, kind: str, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: {kind}; charset=utf-8\r\nContent-Length: {len(body)}\r\n"
        f"Content-Security-Policy: {page.POLICY}\r\nX-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


class Status:
    """Describes the run as it is now, for HTTP requests, the `status` command and the table that ends a fit.

    `link` holds the view token, without which a request gets the run's phase alone. The token is random, since one made
    from the secret would let its holder test guesses.
    """

    def __init__(self, core: Coordinator, records: Records) -> None:
        self._core = core
        self._records = records
        self._proof = f"view={secrets.token_hex(16)}".encode()
        self.link = f"/?{self._proof.decode()}"
        self._cache: dict[bytes, tuple[float, bytes]] = {}

    def respond(self, request: bytes) -> bytes:
        words = request.split(None, 2)
        if len(words) < 2 or words[0] != b"GET":
            return _response("405 Method Not Allowed", "text/plain", b"Only GET is served here.\n")
        path, _, query = words[1].partition(b"?")
        if path not in (b"/", b"/state.json"):
            return _response("404 Not Found", "text/plain", b"Try / or /state.json.\n")
        if not any(hmac.compare_digest(part, self._proof) for part in query.split(b"&")):
            if path == b"/":
                return _response("200 OK", "text/html", page.render_phase(self._core.shown_phase).encode())
            return _response("200 OK", "application/json", json.dumps({"phase": self._core.shown_phase}).encode())
        until, response = self._cache.get(path, (0.0, b""))
        started = time.monotonic()
        if started >= until:
            if path == b"/":
                response = _response("200 OK", "text/html", encoded(self._page()))
                keep = FRESH_SECONDS
            else:
                response = _response("200 OK", "application/json", json.dumps(self.state()).encode())
                keep = _STATE_SECONDS
            self._cache[path] = (started + max(keep, 50 * (time.monotonic() - started)), response)
        return response

    def state(self) -> Row:
        core = self._core
        roster = core.roster
        call = self._last_call()
        live = self._live(call)
        devices = {host.id: list(host.hello.devices) for host in roster.hosts.values()}
        for number, member in self._cohort(call).items():
            seat = roster.members[number]
            devices[seat.host][seat.slot] = member.device
        shown = figures(call, live)
        shown["ranks"] = [rank for rank in shown["ranks"] if rank["rank"] is not None]
        return {
            "version": RECORD_FORMAT,
            "release": __version__,
            "run": core.run,
            "phase": core.shown_phase,
            "waiting_for": core.awaited or None,
            "page": self.link,
            "mode": call.settings.mode if call.settings else None,
            "call": call.kind or None,
            "doing": call.doing or None,
            "hosts": [{"name": host.name, "devices": devices[host.id]} for host in roster.hosts.values()],
            "joining": len(roster.joining),
            **{key: call.last.get(key) for key in _FROM_LAST_WINDOW},
            **shown,
            "advice": advise(call, live) if call.kind else "",
        }

    def sum_up(self) -> str:
        """What a `fit` ends with. Empty if one rank did it all."""
        call = self._last_call()
        records = self._records
        if not call.last or len(call.members) == 1:
            return ""
        records.check()
        place = "not recorded" if records.failed else f"recorded in {records.folder}"
        title = as_text([[f"El Che, {self._core.settings.mode}: {call.last['window']} windows, {place}"]])
        shown = figures(call)
        shown["seconds_left"] = 0.0
        return f"{title}\n{text.summary(shown, advise(call))}"

    def _last_call(self) -> Call:
        calls = self._records.history.calls
        return calls[-1] if calls else Call("", 0)

    def _page(self) -> str:
        core = self._core
        live = self._live(self._last_call())
        return page.render(core.run, self._records.history, phase=core.shown_phase, now=live, awaited=core.awaited)

    def _live(self, call: Call) -> Live:
        return Live(self._records.elapsed, self._cohort(call), self._core.window_steps())

    def _cohort(self, call: Call) -> dict[int, Member]:
        """The members as they are now. The record learns of a change only with the next window."""
        roster = self._core.roster
        cohort = {}
        for rank, number in enumerate(roster.active):
            host = roster.host_of(number)
            known = call.members.get(number) or Member(rank, host.name)
            device = known.device or host.hello.devices[roster.members[number].slot]
            cohort[number] = replace(known, rank=rank, device=device)
        return cohort
