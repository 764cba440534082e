"""A rank's link to its agent, and through it to the coordinator."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

import zmq

from ..core.protocol.messages import PATIENT, WAITING, Abort, Answer, Attach, Close, StoreOp, Welcome
from ..wire.endpoint import Closed, Endpoint, Opened
from ..wire.shared import Pulse

_T = TypeVar("_T")
_SLICE = 0.1
_GLANCE = 0.05
_LEAST_SILENCE = 10.0


class Halt(BaseException):
    """The coordinator has ended the job. Not an Exception, so that no `except` in user code swallows it."""

    def __init__(self, abort: Abort) -> None:
        super().__init__(abort.text)
        self.abort = abort


class Link:
    def __init__(self, address: str, key: str) -> None:
        self.pulse = Pulse()
        self.heartbeat_timeout = 30.0
        self.closed_window = 0
        self.saves_if_orphaned = False
        self._context = zmq.Context()
        self._endpoint = Endpoint(self._context, key).dial(address)
        self._in_use = False
        self._glance_at = 0.0
        self._postponed: list[Any] = []

    def attach(self, slot: int, deadline: float, trouble: Callable[[], None]) -> Welcome:
        """`trouble` is called while waiting, and raises if the sidecars have failed."""
        while time.monotonic() < deadline:
            event = self._endpoint.next_event(_SLICE)
            if isinstance(event, Welcome):
                return event
            if isinstance(event, Opened):
                self.send(Attach(slot, os.getpid(), self.pulse.handle))
            elif isinstance(event, Abort):
                raise Halt(event)
            elif isinstance(event, Closed):
                time.sleep(1.0)  # Long enough for a sidecar that is on its way out to show its exit code.
                trouble()
                raise Halt(Abort("agent", f"This host's agent ended before the cohort formed: {event.cause}.", True))
            trouble()
        raise Halt(Abort("agent", "Waited in vain for this host's agent and for the cohort to form.", True))

    def send(self, message: Any) -> None:
        self._in_use = True
        try:
            self._endpoint.send(message)
        finally:
            self._in_use = False

    def send_from_signal(self, message: Any) -> None:
        """A handler may have interrupted a send or a receive, and must then leave the socket alone."""
        if self._in_use:
            self._postponed.append(message)
        else:
            self.send(message)

    def poll(self, timeout: float = 0.0) -> Any:
        """The next message, or None. Raises Halt when the job is aborted."""
        while True:
            while self._postponed:
                self.send(self._postponed.pop())
            self._in_use = True
            try:
                message = self._endpoint.next_event(timeout)
            finally:
                self._in_use = False
            if isinstance(message, Close):
                self.closed_window = message.window
                continue
            if isinstance(message, Abort):
                raise Halt(message)
            if isinstance(message, Closed):
                raise self._orphaned("its process ended")
            return message

    def glance(self) -> None:
        """Notice a `Close` or an `Abort` soon, without a system call at every short step."""
        if (now := time.monotonic()) >= self._glance_at:
            self._glance_at = now + _GLANCE
            self.poll()

    def wait(self, kind: type[_T], *others: type) -> _T:
        """Wait for as long as the agent lives: the coordinator bounds the wait, and names whom it is for."""
        self.pulse.beat(WAITING)
        quiet_since = time.monotonic()
        try:
            while not isinstance(message := self.poll(_SLICE), (kind, *others)):
                self.check_agent(quiet_since)
        finally:
            self.pulse.beat(PATIENT)
        return message  # type: ignore[return-value]

    def check_agent(self, since: float) -> None:
        limit = max(_LEAST_SILENCE, 2 * self.heartbeat_timeout)
        if time.monotonic() - max(since, self.pulse.touched) > limit:
            raise self._orphaned(f"it showed no sign of life for {limit:g} s")

    def store(self, op: str, key: str, value: bytes = b"") -> bytes | None:
        self.send(StoreOp(op, key, value))
        return self.wait(Answer).value

    def close(self) -> None:
        self._context.destroy()

    def _orphaned(self, cause: str) -> Halt:
        return Halt(Abort("agent", f"This host's agent is lost: {cause}.", alone=True, save=self.saves_if_orphaned))
