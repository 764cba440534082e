"""Remembers what a host saved after it lost the coordinator, so that the host can offer it to a resumed run."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError
from ..core.protocol.messages import Wrote
from ..wire.states import RUNS, State, States


class Held:
    """Lists the states that this host has saved on its own, in a `states.json` in `folder`.

    Giving that folder to `launch --resume` makes this host the run's launcher.
    """

    def __init__(self, run: str, host: str, script: Sequence[str]) -> None:
        run_name, host_name = (re.sub(r"[^\w-]", "_", name)[:100] for name in (run, host))
        self.folder = (RUNS / run_name / f"on-{host_name}").absolute()
        self._run = run
        self._script = script

    def add(self, wrote: Wrote) -> None:
        states = States(self.folder, self._run, self._script)
        states.look_in(*[Path(wrote.file).parent] if wrote.file else [])
        states.add(wrote.file or wrote.path, wrote.fit, wrote.step)

    def newest(self) -> State | None:
        with suppress(UsageError):
            return States.read(self.folder).newest()
        return None
