"""Notices when every rank waits and nothing is on its way that could end the wait."""

from ..options import Settings
from ..protocol import messages as m
from .membership import Roster

# Heartbeats go once a second or more often. One that is this late is queued behind a large message, or its line is
# dead, which has a bound of its own.
LATE_SECONDS = 5.0
# The least time that a process group gets to form.
_FORMING_SECONDS = 20.0


def standstill_limit(settings: Settings) -> float:
    """Twice what ranks give their process group to form or to reduce, so that its own error and retries come first."""
    return 2 * max(settings.stall_timeout, 1.5 * settings.resilience.heartbeat_timeout, _FORMING_SECONDS)


class Standstill:
    """Measures for how long all ranks have waited with no progress.

    That puts a deadline on a round, a meeting or a transfer for which no single rank is to blame.

    A rank that does anything but wait has a bound of its own, and so has one that no longer runs. This covers the rest.
    Any message is progress, and so is any piece of a tensor or a file, however slow the link.
    """

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._has_progressed = True
        self._progressed_at = 0.0
        self._last_beats: dict[int, float] = {}

    def note_progress(self) -> None:
        self._has_progressed = True

    def hear(self, host: int, message: m.Message, now: float) -> None:
        """Take note of any message from a host."""
        if not isinstance(message, m.Beat):
            self.note_progress()
            return
        self._last_beats[host] = now
        active = set(self._roster.active)
        pulses = [pulse for member, pulse in message.pulses.items() if member in active]
        all_listen = all(activity == m.WAITING and seconds < LATE_SECONDS for activity, seconds in pulses)
        if message.moving or not all_listen:
            self.note_progress()

    def seconds(self, now: float) -> float:
        """For how long the cohort has stood still. This is to be asked at every tick."""
        last_beats = [self._last_beats.get(host, now) for host in self._roster.hosts]
        is_late = any(now - last_beat > LATE_SECONDS for last_beat in last_beats)
        if self._has_progressed or is_late or not self._roster.active:
            self._has_progressed = False
            self._progressed_at = now
        return now - self._progressed_at
