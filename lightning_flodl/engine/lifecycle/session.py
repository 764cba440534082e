"""Keeps this process's place in a cohort.

Like a process group, that place lasts from its first job to the script's end.
"""

import atexit
import os
import sys
import threading
from contextlib import suppress

import torch

from ...core.cohort import exit_codes
from ...core.protocol.messages import Abort, Bye, Fail
from ...rank import forks
from ...rank.link import Halt, Link
from ...rank.threads import OneThreadHandle
from ...rank.world import World
from ...sidecar.config import DEVICES, JOIN_SECONDS
from ..overrides import Overrides
from .sidecars import Access, Sidecars

_ORPHANED_SECONDS = 10.0
_current: "Session | None" = None


def current() -> "Session | None":
    return _current if _current is not None and _current.pid == os.getpid() else None


class Session:
    """Connects this process to its cohort, and holds what must outlast a single job, such as a fit or a test.

    `jobs` counts the jobs so far, and the script `is_in_job` while one runs. `ended` is set once this rank is out of
    the cohort for good. `last_abort` has the reason and the checkpoint of the last job that was aborted. `overrides`
    are undone when the session closes.
    """

    def __init__(self, access: Access, sidecars: Sidecars | None, patience: float) -> None:
        global _current
        self.pid = os.getpid()
        self.jobs = 0
        self.is_in_job = False
        self.ended: Abort | None = None
        self.last_abort: tuple[str, str | None] | None = None
        self.overrides = Overrides()
        # Whether a fit has gone on from a saved state, so that the ranks may not be those that the script expects.
        self.has_resumed = False
        self.device: torch.device | None = None
        self.slot = access.slot
        self.devices = access.devices
        self.replaceable = access.started_by_agent
        self._sidecars = sidecars
        self._patience = patience
        link = Link(access.address, access.key)
        try:
            welcome = link.attach(access.slot, JOIN_SECONDS + 10, sidecars.check if sidecars else lambda: None)
        except BaseException as error:
            link.close()
            if sidecars is not None:
                sidecars.stop(0.0)
            if isinstance(error, Halt):
                raise exit_codes.error_for(error.abort.text, error.abort.reason) from None
            raise
        self.run = welcome.run
        self.local = welcome.local
        self.vital = welcome.vital
        self.far_address = welcome.address
        self.seat = welcome.seat
        self.cohort = OneThreadHandle(link, welcome.seat)
        self.led_at_first = self.cohort.leads
        self.cohort.watchers.append(self._on_new_view)
        _current = self
        self._world = World(self.cohort, patience, self.overrides.patch)
        self._on_new_view()
        atexit.register(self.close)
        forks.leave_garbage_to_parent()

    @property
    def can_be_joined(self) -> bool:
        """Whether `launch` or `join` has started this rank. Only they start one with its devices named."""
        return DEVICES in os.environ

    def begin_job(self) -> None:
        """Count a job, and set up the default process group. That stays, for the collectives between jobs."""
        self.jobs += 1
        self.cohort.thread = threading.current_thread()
        self._world.install()

    def close(self) -> None:
        global _current
        if current() is not self:
            return
        _current = None
        atexit.unregister(self.close)
        error = getattr(sys, "last_value", None) if not hasattr(sys, "ps1") else None
        link = self.cohort.link
        with suppress(Exception):
            if error is not None and not self.cohort.alone and self.cohort.size > 1:
                link.send(Fail(text=f"{type(error).__name__}: {error}"))
            link.send(Bye("" if error is None or self.cohort.size == 1 else f"its script raised {error!r}"))
        self._world.uninstall()
        self.overrides.close()
        link.close()
        reason = self.ended.reason if self.ended else ""
        # A rank that failed alone leaves its sidecars to the others. One that lost a sidecar has nobody to wait for.
        if self._sidecars is not None and reason != "failure":
            self._sidecars.stop(_ORPHANED_SECONDS if reason in ("agent", "coordinator") else self._patience)

    def _on_new_view(self) -> None:
        self._world.resize()
        if not self.cohort.alone or self.cohort.joining:
            self._publish_view()

    def _publish_view(self) -> None:
        """Update RANK, WORLD_SIZE and their like where they are set, since libraries that shard a stream read them."""
        cohort = self.cohort
        nodes = self.cohort.view.nodes
        node = nodes[cohort.rank]
        hosts = len(set(nodes))
        values = {"RANK": cohort.rank, "GLOBAL_RANK": cohort.rank, "WORLD_SIZE": cohort.size, "NNODES": hosts}
        values |= {"NODE_RANK": node, "GROUP_RANK": node, "GROUP_WORLD_SIZE": hosts}
        values["LOCAL_WORLD_SIZE"] = nodes.count(node)
        os.environ.update({name: str(value) for name, value in values.items() if name in os.environ})
