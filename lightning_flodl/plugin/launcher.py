"""Lightning's launcher: it gets this process into a cohort, and sees each Trainer call through to its end."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from ..core.errors import RunAborted
from ..rank.link import Halt
from ..wire import linux
from . import session as sessions
from . import sidecars as sidecars_
from .halting import Halting
from .internals import flavor as flavors
from .run import Run
from .session import Session
from .sidecars import Access, Sidecars


def _supervise(strategy: Any, trainer: Any, session: Session, call: Callable[[], Any]) -> Any:
    if session.ended is not None:
        raise RunAborted(f"This rank is no longer in a cohort: {session.ended.text}", session.ended.reason)
    strategy.run = run = Run(strategy, trainer, session)
    halting = Halting(run)
    try:
        with halting.signals():
            try:
                run.open()
                try:
                    result = call()
                except flavors.tuner_exit(run.flavor):
                    run.finish()
                    raise
                run.finish()
                return result
            except flavors.tuner_exit(run.flavor):
                raise
            except Halt as halt:
                raise halting.on_abort(halt.abort) from None
            except BaseException as error:
                outcome = halting.on_exception(error)
                if outcome is error:
                    raise
                raise outcome from None
    finally:
        strategy.run = None
        run.close()


@dataclass
class _InWorker:
    """What a spawned or forked worker runs. `function` is a method of that worker's copy of the Trainer."""

    function: Any
    access: Access

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer, access = self.function.__self__, self.access
        slot = int(os.environ["LOCAL_RANK"])
        session = Session(Access(access.address, access.key, slot, access.devices), None, trainer.strategy.patience)
        try:
            return _supervise(trainer.strategy, trainer, session, lambda: self.function(*args, **kwargs))
        finally:
            session.close()


class Launcher:
    def __init__(self, strategy: Any, start_method: str) -> None:
        self._strategy = strategy
        popen = start_method == "popen"
        self._workers = None if popen else flavors.worker_launcher(strategy.flavor, strategy, start_method)

    @property
    def is_interactive_compatible(self) -> bool:
        return self._strategy.num_processes == 1 or bool(self._workers and self._workers.is_interactive_compatible)

    def kill(self, signum: int) -> None:
        """The agent ends the ranks that it started."""

    def launch(self, function: Callable, *args: Any, trainer: Any = None, **kwargs: Any) -> Any:
        strategy = self._strategy
        linux.require()
        strategy.flavor.check(trainer)
        session = sessions.current()
        if session is None:
            access = sidecars_.from_agent()
            external = strategy.cluster_environment.creates_processes_externally
            if access is None and self._workers is not None and not external:
                return self._launch_workers(function, args, kwargs, trainer)
            session = Session(access, None, strategy.patience) if access else self._start(external=external)
            if strategy.world_size > 1 or access:
                flavors.limit_threads(strategy.flavor, strategy.num_processes)
        elif session.devices not in (0, strategy.num_processes):
            raise ValueError(
                f"This script already runs {session.devices} rank(s) per host, and this Trainer asks for "
                f"{strategy.num_processes}. Use one number of devices with ElCheStrategy in a script."
            )
        try:
            return _supervise(strategy, trainer, session, lambda: function(*args, **kwargs))
        finally:
            if session.vital and session.devices == 1 and strategy.num_nodes == 1:
                session.close()  # No other process runs this script, so nothing needs to outlast the call.

    def _sidecars(self, *, external: bool) -> tuple[Sidecars, int, int]:
        """With the number of ranks on this host, and in all."""
        strategy = self._strategy
        here, nodes, ranks = strategy.cluster_environment.placement(strategy.num_processes, strategy.num_nodes)
        devices = [str(device) for device in strategy.parallel_devices]
        devices = devices[:here] if len(devices) >= here else devices[:1] * here
        return Sidecars(strategy.cluster_environment, devices, nodes, external=external), here, ranks

    def _start(self, *, external: bool) -> Session:
        strategy, environment = self._strategy, self._strategy.cluster_environment
        sidecars, here, ranks = self._sidecars(external=external)
        slot = environment.local_rank()
        if slot == 0 and external:
            sidecars.start([None] * here, None, ranks, vital=False)
        elif slot == 0:
            commands = [flavors.rank_command(strategy.flavor, each) for each in range(1, here)]
            if ranks > 1:
                # As Lightning's own launcher does, for libraries and later Trainers that read them.
                os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
                os.environ.update(LOCAL_RANK="0", NODE_RANK=str(environment.node_rank()), WORLD_SIZE=str(ranks))
            cwd = commands[0][1] if commands else None
            sidecars.start([None, *(command for command, _ in commands)], cwd, ranks, vital=True)
        access = sidecars.access(slot)
        if external:
            access = Access(access.address, access.key, slot, 0)
        return Session(access, sidecars if slot == 0 else None, strategy.patience)

    def _launch_workers(self, function: Callable, args: Any, kwargs: Any, trainer: Any) -> Any:
        assert self._workers is not None
        sidecars, here, ranks = self._sidecars(external=False)
        sidecars.start([None] * here, None, ranks, vital=False)
        patience = 10.0
        try:
            return self._workers.launch(_InWorker(function, sidecars.access(0)), *args, trainer=trainer, **kwargs)
        except (ProcessRaisedException, ProcessExitedException) as error:
            raise RunAborted(str(error).strip(), "exception") from None
        except KeyboardInterrupt:
            self._workers.kill(signal.SIGTERM)
            patience = self._strategy.patience
            raise
        finally:
            sidecars.stop(patience)
