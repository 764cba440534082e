"""Runs collectives on an NCCL or gloo group that can be given up, as when a rank dies.

No call on the group holds this rank beyond the coordinator's next message.
"""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, TimeoutError as FutureTimeout
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist

from ..core.protocol import states
from ..core.protocol.messages import PATIENT, WAITING, Reduce, StoreOp
from . import torch_internals
from .cohort import CohortHandle

log = logging.getLogger("lightning_flodl.collectives")
_ADDRESS_KEY = "the coordinator's address"
_SPIN_SECONDS = 0.002
_SLICE = timedelta(milliseconds=100)
_T = TypeVar("_T")


class Superseded(Exception):
    """Ends the wait in a round because the coordinator has started another, which `reduce` describes."""

    def __init__(self, reduce: Reduce) -> None:
        self.reduce = reduce


def _own_address(towards: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(towards.strip("[]"), 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _in_background(work: Callable[[], _T]) -> Future[_T]:
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="flodl-group", daemon=True).start()
    return future


class PeerGroup:
    """Holds the NCCL or gloo group over which the ranks average, and forms it anew if it fails or they change."""

    def __init__(
        self, cohort: CohortHandle, device: torch.device, far_address: str, timeouts: tuple[float, float]
    ) -> None:
        """`timeouts` bound one try at forming the group, and one collective."""
        self._cohort = cohort
        self._device = device
        self._far = far_address
        self._form_seconds, self._work_seconds = timeouts
        self._key: tuple[int, tuple[int, ...]] | None = None
        self._held: list[tuple[dist.ProcessGroup, dist.Store]] = []
        if far_address:
            cohort.link.store("set", _ADDRESS_KEY, far_address.encode())

    def run(self, reduce: Reduce, name: str, start: Callable[[dist.ProcessGroup], dist.Work]) -> None:
        """Run the collective that `start` issues on the group. Raises Superseded, or RuntimeError if it fails."""
        rank = reduce.group.index(self._cohort.member)
        if len(reduce.group) == 1:
            return
        try:
            if self._key != (reduce.generation, reduce.group):
                self.close()
                self._form(reduce, rank)
            log.debug("rank %d enters %s of round %d", rank, name, reduce.round)
            work = start(self._held[0][0])
            self._await(partial(self._completes, work), self._work_seconds, name)
            work.wait()  # A collective that failed also counts as completed; this raises its error.
            log.debug("rank %d leaves %s of round %d", rank, name, reduce.round)
        except BaseException:
            self._cohort.link.pulse.beat(PATIENT)
            self.close()
            raise

    def close(self) -> None:
        """Abort the group. That can block on a dead peer, so it happens off this thread."""
        held = self._held
        self._held = []
        self._key = None

        def end() -> None:
            with suppress(RuntimeError):
                held[0][0].abort()
            held.clear()

        if held:
            ending = _in_background(end)
            # Two NCCL communicators must not be aborted and formed at once.
            with suppress(FutureTimeout):
                ending.result(self._form_seconds if self._device.type == "cuda" else 0.1)

    def _completes(self, work: dist.Work) -> bool:
        """Gloo can be waited for in slices. To NCCL, a wait that runs out is a failure, so it is polled."""
        if self._device.type != "cuda":
            with suppress(RuntimeError):
                work.wait(_SLICE)
        return work.is_completed()

    def _await(self, done: Callable[[], bool], seconds: float, what: str) -> None:
        link = self._cohort.link
        started = self._cohort.link.clock.now()
        while not done():
            link.pulse.beat(WAITING)
            waited = link.clock.now() - started
            if (message := link.poll(0.001 if waited > _SPIN_SECONDS else 0.0)) and states.IN_GROUP.accepts(message):
                raise Superseded(message)
            if waited > seconds:
                raise RuntimeError(f"waited {seconds:g} s for the other ranks in {what}")
            link.check_agent()
            time.sleep(0)
        link.pulse.beat(PATIENT)

    def _store(self, op: str, key: str, value: bytes = b"") -> bytes | None:
        link = self._cohort.link
        link.send(StoreOp(op, key, value))
        newer = None
        while isinstance(answer := link.wait(states.FORMING_GROUP), Reduce):
            newer = answer
        if newer is not None:
            raise Superseded(newer)
        return answer.value

    def _form(self, reduce: Reduce, rank: int) -> None:
        size = len(reduce.group)
        key = f"group {reduce.round}"
        timeout = timedelta(seconds=self._form_seconds)
        address = _own_address(self._far or (self._store("get", _ADDRESS_KEY) or b"127.0.0.1").decode())
        store = None
        if rank == 0:
            listener = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
            port = listener.getsockname()[1]
            store = dist.TCPStore(
                address, port, None, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            self._store("set", key, f"{address} {port}".encode())
        self._await(lambda: self._store("get", key) is not None, self._form_seconds, "the group's rendezvous")
        host, leader_port = (self._store("get", key) or b"").decode().split()

        def form() -> tuple[dist.ProcessGroup, dist.Store]:
            rendezvous = store or dist.TCPStore(host, int(leader_port), None, False, timeout)
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                # The watchdog would end the process. We abort the group ourselves, and go on.
                os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
                os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
                os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
                # After an error the watchdog sleeps four times this, by default a minute, and holds up `abort`.
                os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "10")
                patience = timedelta(seconds=2 * self._work_seconds)
                group = torch_internals.nccl_group(rendezvous, rank, size, patience, self._device)
                # NCCL connects on the first collective, inside the call.
                with torch.cuda.stream(torch.cuda.Stream(self._device)):
                    group.allreduce([torch.zeros(1, device=self._device)]).wait()
                    torch.cuda.current_stream().synchronize()
            else:
                chosen = None if "GLOO_SOCKET_IFNAME" in os.environ else address
                group = torch_internals.gloo_group(rendezvous, rank, size, timeout, chosen)
                group.set_timeout(timedelta(seconds=self._work_seconds))
            return group, rendezvous

        forming = _in_background(form)
        self._await(forming.done, self._form_seconds, "forming the group")
        self._held = [forming.result()]
        self._key = (reduce.generation, reduce.group)
