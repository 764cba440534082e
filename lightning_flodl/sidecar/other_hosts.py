"""Lets a resumed run fetch a newer state from another host, which saved it when it lost the coordinator."""

import logging
from collections import Counter
from collections.abc import Callable

from ..core.protocol import messages as m
from ..wire.states import State
from .folders import Folders

log = logging.getLogger(__name__)


class OtherHosts:
    """Holds back a resumed run until its former hosts have said what they have saved, and asks for the newest state.

    It waits `patience` seconds for those hosts, and for as long as a state is on its way.
    """

    def __init__(self, folders: Folders, patience: float, clock: Callable[[], float]) -> None:
        self._folders = folders
        self._clock = clock
        self._deadline = clock() + patience
        self._awaited = Counter(folders.states.hosts if folders.is_resumed else ())
        self._unheard: dict[int, str] = {}
        self._uploading: dict[int, m.Holds] = {}
        if self._awaited:
            log.info(
                f"waiting up to {patience:g} s for {', '.join(self._awaited)}, which may hold a newer state. "
                "Pass --resume-timeout to wait more or less."
            )

    def on_hello(self, host: int, hello: m.Hello) -> None:
        if self._folders.is_resumed and not hello.local:
            self._unheard[host] = hello.name

    def on_holds(self, host: int, holds: m.Holds) -> m.Wanted | None:
        """Returns what to ask of that host, if its state is the newest. Called only before the cohort has formed."""
        if host not in self._unheard:
            return None
        self._awaited -= Counter([self._unheard.pop(host)])
        rivals = [(each.fit, each.step) for each in self._uploading.values()]
        if not self._is_newer(holds) or any(rival >= (holds.fit, holds.step) for rival in rivals):
            return None
        self._uploading[host] = holds
        return m.Wanted(f"shutdown.host{host}.ckpt")

    def on_uploaded(self, host: int, place: str) -> None:
        holds = self._uploading.pop(host, None)
        if holds is not None and place and self._is_newer(holds):
            self._folders.resume_from(State(holds.fit, holds.step, True, place))

    def on_lost(self, host: int) -> None:
        self._unheard.pop(host, None)
        self._uploading.pop(host, None)

    def are_awaited(self) -> bool:
        if self._awaited and self._clock() > self._deadline:
            log.warning(f"going on without {', '.join(self._awaited)}. Any state that was saved there is not used.")
            self._awaited.clear()
        return bool(self._awaited or self._unheard or self._uploading)

    def _is_newer(self, holds: m.Holds) -> bool:
        """At one step, a checkpoint is better than a recovery file."""
        best = self._folders.resume
        return holds.fit > 0 and (best is None or (holds.fit, holds.step, True) > (best.fit, best.step, best.whole))
