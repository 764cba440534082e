"""The part of the coordinator that decides what the loss of a rank or a host means for the run."""

from __future__ import annotations

from .cohort import commands as c
from .cohort import meetings
from .cohort.membership import Roster
from .cohort.shutdown import Shutdown
from .options import Settings
from .protocol import messages as m
from .training.job import CannotGoOn, Job

# First steps may compile, and outside the batch loop one rank may work alone: both get this many stall timeouts.
PATIENCE = 10


class Survival:
    """A method raises CannotGoOn if the run must end. `busy` members are inside a Trainer call."""

    def __init__(self, *, supervised: bool) -> None:
        self.roster = Roster()
        self.settings = Settings()
        self.job: Job | None = None
        self.shutdown: Shutdown | None = None
        self.requests: dict[int, meetings.Request] = {}
        self.busy: set[int] = set()
        self.first_size = 0
        self.script_ended = False
        self._supervised = supervised
        self._finished = False

    def emit(self, command: c.Command) -> None:
        self.roster.commands.append(command)

    def on_failure(self, member: int, fail: m.Fail) -> None:
        if not fail.machine:
            raise CannotGoOn(fail.reason, f"{self.roster.name(member)} ended the run:\n{fail.text}")
        self.roster.tell([member], m.Abort("failure", fail.text, alone=True))
        self._bury(member, fail.text, fail.position)

    def on_exit(self, exited: m.Exited) -> None:
        member, who = exited.member, self.roster.name(exited.member)
        crashed = exited.code is not None and exited.code > 0
        if member not in self.roster.active or self.shutdown:
            self._remove(member)
        elif not exited.attached and exited.code is not None and exited.code >= 0:
            self._remove(member)
            advice = "" if crashed else " The script must call fit on a Trainer with strategy=ElCheStrategy(...)."
            raise CannotGoOn("exception", f"{who} ended before it reached the Trainer: {exited.cause}.{advice}")
        elif member not in self.busy and exited.attached and not exited.code:
            self._finished = True
            self.script_ended |= exited.vital
            self._remove(member)
        elif exited.vital:
            self._remove(member)
            raise CannotGoOn("script", f"{who}, which the run cannot do without, is gone: {exited.cause}.")
        else:
            self._bury(member, exited.cause, exited.position)

    def check_stall(self, member: int, activity: int, seconds: float) -> None:
        limit = self.settings.stall_timeout * (1 if activity == m.STEPPING else PATIENCE)
        if activity == m.WAITING or seconds <= limit or member not in self.roster.members:
            return
        awaited = bool(self.requests) or (member in self.busy and (self._supervised or self.first_size > 1))
        if member not in self.roster.active or (self.shutdown and member == self.shutdown.saver):
            self.evict(member)
        elif awaited and not self.shutdown:
            who = self.roster.name(member)
            self.evict(member)
            raise CannotGoOn(
                "stall",
                f"Waited {seconds:.0f} s for {who}, which is alive and made no progress. "
                "If its work takes this long, raise Resilience(stall_timeout=...).",
            )

    def lose_host(self, host: int, cause: str) -> None:
        roster = self.roster
        verdicts = []
        for member in reversed(roster.on_host(host)):
            try:
                self._bury(member, cause, -1)
            except CannotGoOn as error:
                verdicts.append(error)
        self.emit(c.Note("host", f"{roster.hosts.pop(host).name} is gone"))
        self.emit(c.Disconnect(host))
        if verdicts:
            raise verdicts[0]

    def _remove(self, member: int, position: int = -1) -> None:
        was_active = member in self.roster.active
        self.roster.remove(member)
        self.requests.pop(member, None)
        self.busy.discard(member)
        if self.job and was_active:
            self.job.lose(member, position)

    def evict(self, member: int) -> None:
        self.emit(c.Send(self.roster.members[member].host, m.Evict(member)))
        self._remove(member)

    def dismiss(self, member: int, reason: str, text: str) -> None:
        self.emit(c.Note("left" if reason == "left" else "refused", text))
        self.roster.tell([member], m.Abort(reason, text, alone=True))
        self._remove(member)

    def _bury(self, member: int, cause: str, position: int) -> None:
        roster, resilience = self.roster, self.settings.resilience
        if member not in roster.active or self.shutdown:
            self._remove(member)
            return
        text = f"{roster.name(member)} is lost: {cause}"
        self.emit(c.Note("death", text, roster.active.index(member)))
        self._remove(member, position)
        if self.job is not None:
            self.job.failures += 1
            if resilience.max_failures is not None and self.job.failures > resilience.max_failures:
                raise CannotGoOn("max_failures", f"More than max_failures={resilience.max_failures}: {text}")
        if self.busy or not self._finished:
            self.check_quorum(text)

    def check_quorum(self, text: str, without: int = 0) -> None:
        left = len(self.roster.active) - len(self.roster.fresh) - without
        least = self.settings.resilience.min_ranks
        if left < least:
            reason = "min_ranks" if left + without else "all_lost"
            raise CannotGoOn(reason, f"{left} rank(s) left, fewer than min_ranks={least}: {text}")
