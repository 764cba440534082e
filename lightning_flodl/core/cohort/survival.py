"""Decides what the loss of a rank or a host means for the run."""

from collections.abc import Callable, Sequence

from ..errors import CannotGoOn
from ..options import Settings
from ..protocol import messages as m
from .commands import Disconnect, Note, Outbox, Send
from .membership import Roster, Stage
from .shutdown import Shutdown
from .standstill import Standstill, standstill_limit

# First steps may compile, and outside the batch loop one rank may work alone: both get this many stall timeouts.
PATIENCE = 10


class Survival:
    """Handles ranks that fail, exit or stall, and decides whether the run goes on without them.

    A method raises CannotGoOn if the run must end. `on_loss` is called with each member that leaves the cohort, and the
    position that it was stepping.
    """

    def __init__(self, roster: Roster, outbox: Outbox, on_loss: Callable[[int, int], None], supervised: bool) -> None:
        self.shutdown: Shutdown | None = None
        self.standstill = Standstill(roster)
        self.was_refused = False
        self._roster = roster
        self._outbox = outbox
        self._on_loss = on_loss
        self._supervised = supervised
        self._settings = Settings()
        self._failures = 0
        self._any_finished = False
        self._script_ended = False
        self._failed = ""
        self._killed = ""

    @property
    def unfinished(self) -> str:
        """Why a rank has not run the script to its end, or "". Ranks that the run went on without do not count."""
        return self._failed or self._killed

    @property
    def script_failed(self) -> bool:
        """Whether a script has exited with an error of its own, as opposed to being killed."""
        return bool(self._failed)

    def open_job(self, settings: Settings, *, fits: bool) -> None:
        if self._script_ended:
            raise CannotGoOn("script", "The script's own process has ended, and the other ranks cannot go on.")
        for member in self._roster.joining:
            self.dismiss(member, "late", f"the cohort finished its `fit` before {self._roster.name(member)} was ready")
        self._settings = settings
        self._failures = 0
        self.shutdown = None
        self._killed = ""
        if fits and (ranks := len(self._roster.active)) < (least := settings.resilience.min_ranks):
            self.was_refused = True
            raise CannotGoOn(
                "min_ranks",
                f"The run has {ranks} rank(s), fewer than Resilience(min_ranks={least}). Give it more devices, have "
                f"`launch` wait for them with --min-ranks {least}, or lower min_ranks.",
            )

    def shut_down(self, reason: str, text: str, now: float) -> None:
        self._roster.requests.clear()
        for member in self._roster.joining:
            self.evict(member)
        self.shutdown = Shutdown(reason, text, self._roster, self._outbox, now, self._settings.stall_timeout)

    def on_failure(self, member: int, fail: m.Fail, *, stopping: bool) -> None:
        """Handle a rank's report that it has failed.

        A rank whose machine has failed is let go only if the run goes on without it. Otherwise it may yet save. One
        whose device cannot be used at all never took part, so it does not count towards `max_failures`.
        """
        if member in self._roster.joining:
            self.dismiss(member, "exception", f"{self._roster.name(member)} could not start: {fail.text}")
        elif fail.machine and not stopping and set(self._roster.active) - self._roster.fresh - {member}:
            self._outbox.tell([member], m.Abort(reason="failure", text=fail.text, alone=True))
            self._on_death(member, fail.text, fail.position, counts=fail.reason != "device")
        else:
            raise CannotGoOn(fail.reason, f"{self._roster.name(member)} ended the run:\n{fail.text}")

    def on_exit(self, exited: m.Exited) -> None:
        member = exited.member
        who = self._roster.name(exited.member)
        if exited.code and exited.attached and member in self._roster.active and member not in self._roster.busy:
            # Outside a Trainer call no other rank takes over its work. If the rank was killed and another call
            # follows, the run still counts as finished.
            text = f"{who} did not finish the script: {exited.cause}."
            self._failed, self._killed = (self._failed or text, "") if exited.code > 0 else (self._failed, text)
        if member in self._roster.joining or self.shutdown:
            self._remove(member)
        elif not exited.attached and exited.code is not None and exited.code >= 0:
            self._remove(member)
            advice = "" if exited.code else " The script must train with ElCheStrategy, or in a Cohort."
            raise CannotGoOn("exception", f"{who} ended before it entered the cohort: {exited.cause}.{advice}")
        elif member not in self._roster.busy and exited.attached and not exited.code:
            self._any_finished = True
            self._script_ended |= exited.vital
            self._remove(member)
        elif exited.vital:
            self._remove(member)
            raise CannotGoOn("script", f"{who}, which the run cannot do without, is gone: {exited.cause}.")
        else:
            self._on_death(member, exited.cause, exited.position)

    def check_stall(self, member: int, activity: int, seconds: float) -> None:
        """Evict a rank whose pulse has not beaten for `seconds`, if that is too long and something waits for it.

        The pulse of a rank that waits goes on beating for as long as the rank listens.
        """
        limit = self._settings.stall_timeout * (PATIENCE if activity == m.PATIENT else 1)
        if activity == m.PAUSED or seconds <= limit or not self._is_awaited(member, activity):
            return
        roster = self._roster
        text = f"Waited {seconds:.0f} s for {roster.name(member)}, which is alive and made no progress."
        if activity == m.WAITING:
            text += " It stopped running while it waited: look for a thread that holds the GIL, or a signal handler."
        text += " If its work takes this long, raise Resilience(stall_timeout=...)."
        ends_run = self.shutdown is None and member in roster.active and member not in roster.fresh
        self.evict(member)
        if ends_run:
            raise CannotGoOn("stall", text)
        self._outbox.put(Note("warning", text))

    def _is_awaited(self, member: int, activity: int) -> bool:
        """Whether anything waits for this rank. If not, its time is the script's own, or a debugger's."""
        roster = self._roster
        shutdown = self.shutdown
        if member not in roster.active:
            return member in roster.joining
        if roster.requests or (shutdown is not None and member == shutdown.saver):
            return True
        if not self._supervised and roster.first_size == 1:
            return False
        return activity == m.WAITING or (member in roster.busy and shutdown is None)

    def check_standstill(self, now: float, awaited_in_round: Sequence[str]) -> None:
        """End a wait that every rank is in. `awaited_in_round` names those whose part of an average has not come."""
        seconds = self.standstill.seconds(now)
        if seconds <= standstill_limit(self._settings):
            return
        self.standstill.note_progress()
        roster = self._roster
        shutdown = self.shutdown
        if shutdown is not None and shutdown.saver in roster.active:
            missing = [member for member in roster.active if member == shutdown.saver]
        else:
            missing = [member for member in roster.active if member not in roster.requests] or list(roster.active)
        names = ", ".join(awaited_in_round or [roster.name(member) for member in missing])
        text = f"Waited {seconds:.0f} s for {names}. In that time every rank was waiting, and no data moved."
        if shutdown is None:
            raise CannotGoOn("stall", text)
        self._outbox.put(Note("warning", text))
        for member in missing:
            self.evict(member)

    def check_quorum(self, text: str, without: int = 0) -> None:
        left = len(self._roster.active) - len(self._roster.fresh) - without
        least = self._settings.resilience.min_ranks
        if left < least:
            reason = "min_ranks" if left + without else "all_lost"
            raise CannotGoOn(reason, f"{left} rank(s) left, fewer than min_ranks={least}: {text}")

    def lose_host(self, host: int, cause: str) -> None:
        errors = []
        for member in reversed(self._roster.on_host(host)):
            if member in self._roster.active and member not in self._roster.busy:
                self._killed = f"{self._roster.name(member)} did not finish the script: {cause}."
            try:
                self._on_death(member, cause, -1)
            except CannotGoOn as error:
                errors.append(error)
        self._outbox.put(Note("host", f"{self._roster.hosts.pop(host).name} is gone"), Disconnect(host))
        if errors:
            raise errors[0]

    def evict(self, member: int) -> None:
        self._outbox.put(Send(self._roster.members[member].host, m.Evict(member)))
        self._remove(member)

    def dismiss(self, member: int, reason: str, text: str) -> None:
        if reason == "left" and member in self._roster.active:
            self._note_departure("left", text, member)
        else:
            self._outbox.put(Note("left" if reason == "left" else "refused", text))
        self._outbox.tell([member], m.Abort(reason=reason, text=text, alone=True))
        self._remove(member)

    def _note_departure(self, kind: str, text: str, member: int) -> None:
        roster = self._roster
        host = roster.host_of(member)
        is_last = roster.by_host(roster.active)[host.id] == [member]
        self._outbox.put(Note(kind, text, roster.active.index(member), member, host.name if is_last else ""))

    def _remove(self, member: int, position: int = -1) -> None:
        was_active = member in self._roster.active
        self._roster.move(member, Stage.GONE)
        if was_active:
            self._on_loss(member, position)

    def _on_death(self, member: int, cause: str, position: int, *, counts: bool = True) -> None:
        roster = self._roster
        most = self._settings.resilience.max_failures
        if member in roster.joining or self.shutdown:
            self._remove(member)
            return
        text = f"{roster.name(member)} is lost: {cause}"
        self._failures += counts and member not in roster.leaving
        self._note_departure("death", text, member)
        self._remove(member, position)
        if most is not None and self._failures > most:
            raise CannotGoOn("max_failures", f"More than max_failures={most}: {text}")
        if roster.busy or not self._any_finished:
            self.check_quorum(text)
