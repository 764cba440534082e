"""Connects a rank to its host's agent, and through the agent to the coordinator."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import zmq

from ..core.protocol import states
from ..core.protocol.messages import (
    PATIENT,
    WAITING,
    Abort,
    Attach,
    Close,
    Delivery,
    Get,
    Message,
    MetricBackup,
    Put,
    StoreOp,
    Welcome,
)
from ..wire.clock import AwakeClock
from ..wire.descriptors import DescriptorSocket
from ..wire.endpoint import Closed, Endpoint, Opened
from ..wire.shared import Pulse

_M = TypeVar("_M", bound=Message)
_SLICE = 0.1
_GLANCE = 0.05
_LEAST_SILENCE = 10.0


class Halt(BaseException):
    """Is raised on a rank when the coordinator has ended the job, or the agent is lost.

    It is not an Exception, so that no `except` in user code swallows it.
    """

    def __init__(self, abort: Abort) -> None:
        super().__init__(abort.text)
        self.abort = abort


class Link:
    """Sends and receives a rank's messages over the socket to its host's agent, and notices if the agent is lost.

    `pulse` is the shared memory in which the rank and the agent show each other that they live. `waited` sums the
    seconds spent in `wait`. Two kinds of message may come at any time, and are put aside in `closed` and `backups`.
    """

    def __init__(self, address: str, key: str) -> None:
        self.pulse = Pulse()
        self.heartbeat_timeout = 30.0
        self.closed: Close | None = None
        self.waited = 0.0
        self.backups: list[MetricBackup] = []
        self.saves_if_orphaned = False
        self.descriptor_socket = DescriptorSocket()
        self._address = address
        self._context = zmq.Context()
        self._endpoint = Endpoint(self._context, key).dial(address)
        self.clock = AwakeClock()
        self._heard = (0.0, self.clock.now())
        self._in_use = False
        self._glance_at = 0.0
        self._postponed: list[Message] = []
        self._transfers = itertools.count()

    def attach(self, slot: int, seconds: float, trouble: Callable[[], None]) -> Welcome:
        """Register with the agent, and wait for this rank's seat in the cohort.

        `trouble` is called while waiting, and raises if the sidecars have failed.
        """
        deadline = self.clock.now() + seconds
        while self.clock.now() < deadline:
            event = self._endpoint.next_event(_SLICE)
            if isinstance(event, Welcome):
                return event
            if isinstance(event, Opened):
                self.descriptor_socket, token = DescriptorSocket.dial(self._address)
                self.send(Attach(slot, os.getpid(), self.descriptor_socket.send(self.pulse.memory.fd), token))
            elif isinstance(event, Abort):
                raise Halt(event)
            elif isinstance(event, Closed):
                time.sleep(1.0)  # Long enough for a sidecar that is on its way out to show its exit code.
                trouble()
                raise self.orphaned(f"it ended before the cohort formed ({event.cause})")
            trouble()
        raise self.orphaned("it was waited for in vain, or the cohort did not form")

    def send(self, message: Message) -> None:
        self._in_use = True
        try:
            self._endpoint.send(message)
        finally:
            self._in_use = False

    def send_from_signal(self, message: Message) -> None:
        """Send from a signal handler. If that has interrupted a send or a receive, the next poll sends instead."""
        if self._in_use:
            self._postponed.append(message)
        else:
            self.send(message)

    def poll(self, timeout: float = 0.0) -> Message | None:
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
                self.closed = message
                continue
            if isinstance(message, MetricBackup):
                self.backups.append(message)
                continue
            if isinstance(message, Abort):
                raise Halt(message)
            if isinstance(message, Closed):
                raise self.orphaned("its process ended")
            return message if isinstance(message, Message) else None

    def glance(self) -> None:
        """Notice a `Close` or an `Abort` soon, without a system call at every short step."""
        if (now := time.monotonic()) >= self._glance_at:
            self._glance_at = now + _GLANCE
            if message := self.poll():
                states.STEPPING.accepts(message)

    def wait(self, state: states.State[_M]) -> _M:
        """Wait for as long as the agent lives: the coordinator bounds the wait, and names whom it is for.

        The pulse beats at every slice, so a rank that stops running in here is seen to be stuck.
        """
        started = time.monotonic()
        try:
            while True:
                self.pulse.beat(WAITING)
                if (message := self.poll(_SLICE)) and state.accepts(message):
                    return message
                self.check_agent()
        finally:
            self.pulse.beat(PATIENT)
            self.waited += time.monotonic() - started

    def check_agent(self) -> None:
        """Raise Halt if the agent has been silent for too long.

        Only the time in which this rank was looking counts, so a pause of the whole machine is no silence.
        """
        limit = max(_LEAST_SILENCE, 2 * self.heartbeat_timeout)
        now = self.clock.now()
        if self.pulse.touched != self._heard[0]:
            self._heard = (self.pulse.touched, now)
        elif now - self._heard[1] > limit:
            raise self.orphaned(f"it showed no sign of life for {limit:g} s")

    def store(self, op: str, key: str, value: bytes = b"") -> bytes | None:
        self.send(StoreOp(op, key, value))
        return self.wait(states.ASKING).value

    def carry(self, request: Put | Get) -> Delivery:
        """Ask for a bulk transfer, and wait for the answer to it.

        Other answers are skipped: an abort may have ended the wait for an earlier transfer, whose answer is still to
        come.
        """
        self.send(replace(request, number=(number := next(self._transfers))))
        while (delivery := self.wait(states.CARRYING)).number != number:
            pass
        return delivery

    def close(self) -> None:
        self.descriptor_socket.close()
        self._context.destroy()

    def orphaned(self, cause: str) -> Halt:
        text = f"This host's agent is lost: {cause}."
        return Halt(Abort(reason="agent", text=text, alone=True, save=self.saves_if_orphaned))
