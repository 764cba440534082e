"""Says whom a run is waiting for before it trains, and decides when `launch` tells its user."""

from collections.abc import Sequence

from .membership import OWN_HOST, Admission, Roster

# How long a wait that every run has may last before it is told of, and the time between two reminders.
USUAL_SECONDS = 15.0
REMINDER_SECONDS = 30.0
MOST_NAMES = 8
EARLIER_HOSTS = "the hosts that the run had before, which may hold a newer state"
_START = "`flodl-lightning start`"


def listed(names: Sequence[str]) -> str:
    more = len(names) - MOST_NAMES
    return ", ".join(names[:MOST_NAMES]) + (f" and {more} more" if more > 0 else "")


def missing_hosts(admission: Admission, roster: Roster) -> list[str]:
    """The names of the hosts that the run expects, and that have not joined."""
    there = {OWN_HOST if host.hello.local else host.hello.name for host in roster.hosts.values()}
    return ["this host" if name == OWN_HOST else name for name in admission.expected if name not in there]


def to_join(admission: Admission, roster: Roster) -> str:
    """Words what a run that has not started still needs: hosts by name, a number of ranks, or the word to start."""
    ranks = roster.slots
    needs = []
    if missing := missing_hosts(admission, roster):
        needs.append(listed(missing))
    if ranks < admission.min_ranks:
        needs.append(f"{admission.min_ranks - ranks} more rank(s), to have --min-ranks {admission.min_ranks}")
    elif admission.target_ranks is not None and ranks < admission.target_ranks:
        needs.append(f"{admission.target_ranks - ranks} more rank(s), to have --target-ranks {admission.target_ranks}")
    needed = ", and for ".join(needs)
    if ranks < admission.min_ranks or admission.start == "auto":
        return needed
    if admission.start == "manual" or admission.target_ranks is None:
        return f"{_START} ({listed(missing)} not joined yet)" if missing else _START
    return f"{needed}, or for {_START}"


def time_limit(admission: Admission, ranks: int, waited: float) -> str:
    """Words what happens if no one else comes. It is empty if the run would wait for good."""
    left = max(0.0, admission.timeout - waited)
    if ranks < admission.min_ranks:
        return f"the run gives up in {left:.0f} s"
    return "" if admission.start == "manual" else f"the run starts anyway in {left:.0f} s"


def to_reach_trainer(roster: Roster) -> str:
    """Words which ranks of a run that has started are still in the script's own start-up."""
    names = [roster.name(member) for member in roster.active if member not in roster.requests]
    return f"{listed(names)} to get through the script's start-up" if names else ""


class Reminder:
    """Decides when a wait is told of: when it begins or changes, and again at intervals."""

    def __init__(self) -> None:
        self._awaited = ""
        self._due_at = 0.0

    def is_due(self, awaited: str, now: float, *, is_usual: bool) -> bool:
        """A wait that `is_usual`, such as the one for a script's imports, is told of only if it lasts."""
        if awaited != self._awaited:
            self._awaited = awaited
            self._due_at = now + USUAL_SECONDS if is_usual else now
        if not awaited or now < self._due_at:
            return False
        self._due_at = now + REMINDER_SECONDS
        return True
