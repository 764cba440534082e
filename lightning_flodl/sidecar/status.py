"""Read-only HTTP on the coordinator's port: the state as JSON, and the live page. A stranger gets the phase alone."""

import hmac
import json
import secrets
import time
from collections import Counter

from ..core.coordinator import Coordinator
from ..core.version import RECORD_FORMAT, __version__
from ..views import page
from ..views.record import Row
from ..wire.output import encoded
from .records import Records

# However many ask, a page is built at most this often.
FRESH_SECONDS = 1.0
_STATE_SECONDS = 0.2
_SHARE_WINDOWS = 20
_FROM_LAST_WINDOW = ("window", "epoch", "global_step", "window_size", "reduce_seconds", "loss")


def _response(status: str, kind: str, body: bytes) -> bytes:
    head = (
        f"HTTP/1.1 {status}\r\nContent-Type: {kind}; charset=utf-8\r\nContent-Length: {len(body)}\r\n"
        f"Content-Security-Policy: {page.POLICY}\r\nX-Content-Type-Options: nosniff\r\n"
        "Cache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


class Status:
    """`link` holds the view token. It is random, since one made from the secret would let its holder test guesses."""

    def __init__(self, core: Coordinator, records: Records) -> None:
        self._core, self._records = core, records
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
                return _response("200 OK", "text/html", page.render_phase(self._core.phase).encode())
            return _response("200 OK", "application/json", json.dumps({"phase": self._core.phase}).encode())
        until, response = self._cache.get(path, (0.0, b""))
        started = time.monotonic()
        if started >= until:
            if path == b"/":
                # Tracebacks can quote the user's data, and the page travels unencrypted.
                events = [row | {"text": row["text"].partition("\n")[0]} for row in self._records.events]
                html = page.render(self._core.run, list(self._records.windows), events, phase=self._core.phase)
                response, keep = _response("200 OK", "text/html", encoded(html)), FRESH_SECONDS
            else:
                response = _response("200 OK", "application/json", json.dumps(self.state()).encode())
                keep = _STATE_SECONDS
            self._cache[path] = (started + max(keep, 50 * (time.monotonic() - started)), response)
        return response

    def state(self) -> Row:
        core, roster = self._core, self._core.roster
        recent = list(self._records.windows)[-_SHARE_WINDOWS:]
        steps: Counter[int] = Counter()
        for row in recent:
            steps.update(dict(zip(row["members"], row["steps"], strict=True)))
        last = recent[-1] if recent else {}
        costs = dict(zip(last.get("members", ()), last.get("step_seconds", ()), strict=True))
        total = sum(steps[member] for member in roster.active)
        ranks = [
            {
                "rank": rank,
                "host": roster.host_of(member).name,
                "device": roster.host_of(member).hello.devices[roster.members[member].slot],
                "steps_per_second": 1 / costs[member] if costs.get(member) else None,
                "share": steps[member] / total if total else None,
            }
            for rank, member in enumerate(roster.active)
        ]
        return {
            "version": RECORD_FORMAT,
            "release": __version__,
            "run": self._core.run,
            "phase": core.phase,
            "page": self.link,
            "mode": core.settings.mode if core.job else None,
            "hosts": [{"name": host.name, "devices": host.hello.devices} for host in roster.hosts.values()],
            "ranks": ranks,
            "joining": len(roster.joining),
            **{key: last.get(key) for key in _FROM_LAST_WINDOW},
        }
