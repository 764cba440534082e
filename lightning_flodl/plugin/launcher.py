"""Gets this process into a cohort, and runs each Trainer call there, in the place of Lightning's own launcher."""

import os
import signal
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, cast

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from ..core.errors import RunAborted
from ..engine.lifecycle import devices, session as sessions
from ..engine.lifecycle.job import FITS
from ..engine.lifecycle.sidecars import Access, Sidecars, from_agent
from .call import Call, Setup
from .environment import EnvironmentBase
from .lifecycle import trainer_session
from .lifecycle.trainer_session import TrainerSession
from .lifecycle.workers import Outcomes, unshare
from .lightning import connectors
from .lightning.reuse import Reusable
from .lightning.types import StockLauncher, Trainer, WorkerLauncher
from .probe import script as probed
from .probe.call import ProbedCall


def _in_worker(function: MethodType, access: Access, outcomes: Outcomes, /, *args: object, **kwargs: object) -> object:
    """What a spawned or forked worker runs. `function` is a method of that worker's copy of the Trainer."""
    trainer = cast(Trainer, function.__self__)
    slot = int(os.environ["LOCAL_RANK"])
    launcher = cast(Launcher, trainer.strategy.launcher)
    launcher.flavor.count_as_worker_launcher(Launcher)
    unshare([trainer.lightning_module, *trainer.callbacks])
    try:
        session = TrainerSession(replace(access, slot=slot), None, launcher.patience)
    except RunAborted as aborted:
        outcomes.tell(slot, aborted.reason, None)
        raise
    with closing(session):
        try:
            return launcher.run(trainer, session, partial(function, *args, **kwargs))
        except RunAborted as aborted:
            if aborted.reason == "device" and slot:  # If a worker raises, torch ends all the others.
                return None
            raise
        finally:
            if session.last_abort is not None:
                outcomes.tell(slot, *session.last_abort)


class Launcher(StockLauncher):
    """Starts or joins the cohort when the Trainer launches a call, and then runs that call as one of its ranks.

    `call` is the Trainer call that is running, if there is one.
    """

    def __init__(self, strategy: Reusable, setup: Setup, start_method: str) -> None:
        self.call: Call | None = None
        self.patience = setup.settings.stall_timeout
        self.flavor = setup.flavor
        self._strategy = strategy
        self._setup = setup
        self._environment = cast(EnvironmentBase, strategy.cluster_environment)
        self._workers = None if start_method == "popen" else setup.flavor.worker_launcher(strategy, start_method)
        if probed.is_probed():
            probed.mute(self.flavor, strategy)

    @property
    def is_interactive_compatible(self) -> bool:
        return self._strategy.num_processes == 1 or bool(self._workers and self._workers.is_interactive_compatible)

    def kill(self, signum: int) -> None:
        """Do nothing, since the agent ends the ranks that it started."""

    def launch(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        strategy = self._strategy
        trainer = cast(Trainer, kwargs.pop("trainer"))
        session = trainer_session.current()
        if session is None and sessions.current() is not None:
            raise ValueError(
                "This script has used a Cohort, and a Trainer with ElCheStrategy cannot follow that. Run the Trainer "
                "first, or in a script of its own."
            )
        strategy.decide_on_running_alone()
        if strategy.runs_alone:
            connectors.leave_samplers_alone(trainer)
            return function(*args, **kwargs)
        if trainer.state.fn == "predict" and strategy.expects_all_predictions and self.call is None:
            if session is None and (access := from_agent()):  # The run waits for this rank to reach a Trainer.
                TrainerSession(access, None, self.patience)
                self.flavor.limit_threads(strategy.num_processes)
            with strategy.alone_in_a_call():
                return function(*args, **kwargs)
        if session is not None and session.is_in_job and self.call is None:
            raise ValueError(
                "This Trainer has ElCheStrategy, and was called from a hook of another Trainer that has it too. "
                "Give it devices=1, and it runs on its own."
            )
        if trainer.state.fn == "fit":
            self._setup.state.number = next(FITS)
        if session is None:
            access = from_agent()
            external = self._environment.creates_processes_externally
            if access is None and self._workers is not None and not external:
                return self._launch_workers(self._workers, cast(MethodType, function), *args, trainer=trainer, **kwargs)
            session = TrainerSession(access, None, self.patience) if access else self._start(external=external)
            if strategy.world_size > 1 or access:
                self.flavor.limit_threads(strategy.num_processes)
        elif session.devices not in (0, strategy.num_processes):
            raise ValueError(
                f"This script already runs {session.devices} rank(s) per host, and this Trainer asks for "
                f"{strategy.num_processes}. Use one number of devices with ElCheStrategy in a script."
            )
        try:
            return self.run(trainer, session, partial(function, *args, **kwargs))
        finally:
            if session.vital and session.devices == 1 and strategy.num_nodes == 1:
                session.close()  # No other process runs this script, so nothing needs to outlast the call.

    def run(self, trainer: Trainer, session: TrainerSession, function: partial[object]) -> object:
        session.patch_lightning(self.flavor)
        if not session.jobs:
            session.began_with_one_device = self._strategy.asks_for_one_device
        probing = probed.is_probed()
        self.call = (ProbedCall if probing else Call)(self._setup, trainer, session)
        self.call.arguments = function.args
        session.is_in_job = True
        try:
            with probed.ending(session, self.flavor) if probing else nullcontext():
                return self.call.run(function)
        finally:
            session.is_in_job = False
            self.call = None

    def _sidecars(self, *, external: bool) -> tuple[Sidecars, int, int]:
        """Returns the sidecars, not yet started, with the number of ranks on this host and the number in all."""
        here, nodes, ranks = self._environment.placement(self._strategy.num_processes, self._strategy.num_nodes)
        names = [str(device) for device in self._strategy.parallel_devices or ()]
        names = names[:here] if len(names) >= here else names[:1] * here
        return Sidecars(self._environment, names, nodes, external=external), here, ranks

    def _start(self, *, external: bool) -> TrainerSession:
        environment = self._environment
        slot = self._environment.local_rank()
        if slot and not external:
            raise RuntimeError(
                "Lightning attempted to launch new distributed processes with `local_rank > 0`. Unset LOCAL_RANK, or "
                "have your ClusterEnvironment say that it `creates_processes_externally`."
            )
        if not external and self._strategy.num_nodes == 1:
            self._strategy.parallel_devices = devices.from_first_usable(self._strategy.parallel_devices or [])
        sidecars, _, ranks = self._sidecars(external=external)
        if ranks > 1 and not external:
            # As Lightning's own launcher does, for libraries and later Trainers that read them.
            os.environ.update(MASTER_ADDR=environment.main_address, MASTER_PORT=str(environment.main_port))
            os.environ.update(LOCAL_RANK="0", NODE_RANK=str(environment.node_rank()), WORLD_SIZE=str(ranks))
        access = sidecars.open(slot, ranks, self.flavor.rank_command)
        return TrainerSession(access, sidecars if slot == 0 else None, self.patience)

    def _launch_workers(self, workers: WorkerLauncher, function: MethodType, *args: object, **kwargs: Any) -> object:
        sidecars, here, ranks = self._sidecars(external=False)
        sidecars.start([None] * here, None, ranks, vital=False)
        patience = 10.0
        outcomes = Outcomes()
        try:
            return workers.launch(partial(_in_worker, function, sidecars.access(0), outcomes), *args, **kwargs)
        except (ProcessRaisedException, ProcessExitedException) as error:
            raise outcomes.aborted(error) from None
        except KeyboardInterrupt:
            workers.kill(signal.SIGTERM)
            patience = self.patience
            raise
        finally:
            outcomes.close()
            sidecars.stop(patience)
