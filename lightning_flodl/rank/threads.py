"""Keeps other threads and forked processes off a rank's link, which carries one conversation at a time."""

import os
import threading

from ..core.protocol.messages import Seat
from ..core.training.phase import ALLOWED, Caller, Verdict
from . import torch_internals
from .cohort import CohortHandle
from .link import Link

USE_GLOO = 'Make a group with torch.distributed.new_group(backend="gloo") on every rank, and pass it to this call.'


class OneThreadHandle(CohortHandle):
    """A handle that refuses collective calls from any `thread` but the one that runs the Trainer, or from a fork."""

    def __init__(self, link: Link, seat: Seat) -> None:
        super().__init__(link, seat)
        self.thread = threading.current_thread()
        self._pid = os.getpid()

    @property
    def on_own_thread(self) -> bool:
        """Whether the caller may use the link.

        A backward pass may: on a GPU it has threads of its own, and the thread that called it waits for them.
        """
        own = threading.current_thread() is self.thread or not self.thread.is_alive() or torch_internals.in_backward()
        return own and os.getpid() == self._pid

    def meets(self, name: str, caller: Caller) -> bool:
        if not self.on_own_thread and ALLOWED[self.phase, caller] is not Verdict.LOCAL:
            raise RuntimeError(
                f"{name} was called from another thread or process than the one that trains, which our default group "
                f"does not serve. Call it from that one. For a call of torch.distributed there is a way: {USE_GLOO}"
            )
        return super().meets(name, caller)
