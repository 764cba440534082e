"""One Trainer call on a rank: the parts that it is made of, wired to the Trainer for as long as it lasts."""

from __future__ import annotations

import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_info

from ..core.protocol.messages import Configure, Configured, JobDone
from ..core.report import WindowReport
from ..rank.group_reducer import GroupReducer
from ..rank.model import OneModel
from ..rank.peer_group import PeerGroup
from ..rank.reducer import Reducer
from ..rank.shared_reducer import SharedReducer
from ..views.record import Totals, as_text
from . import devices, signature
from .collectives import Collectives
from .data import TrainingData
from .evaluation import Evaluation
from .fitting import Fitting
from .handover import Handover
from .internals import connectors, metrics
from .internals.callbacks import Callbacks
from .internals.flavor import Flavor
from .internals.patches import Patches
from .internals.train_loop import TrainLoop
from .sampler import CohortSampler
from .session import Session

_TOTALS = ("seconds", "reduce_seconds", "members", "hosts", "steps", "compute_seconds", "wait_seconds")


class Run:
    """`position` is the one being stepped, or -1. `nominal` is the world size that the clock is set by."""

    model: OneModel

    def __init__(self, strategy: Any, trainer: Any, session: Session) -> None:
        self.strategy, self.trainer, self.session = strategy, trainer, session
        self.flavor: Flavor = strategy.flavor
        self.settings = strategy.settings
        self.cohort = cohort = session.cohort
        self.patches = patches = Patches()
        self.nominal, self.seed, self.sampler_seed = cohort.size, 0, 0
        self.steps_taken, self.position, self.steps_began = 0, -1, False
        self.signature: dict[str, str] = {}
        self.reducer: Reducer | None = None
        self.run_dir = Path(strategy.run_dir or Path(devices.local_root(trainer)) / "elche" / session.run).absolute()
        self._totals = Totals()
        self._warned: set[str] = set()
        self._led = cohort.leads
        self.callbacks = Callbacks(trainer, self.flavor)
        self.fitting = Fitting(self)
        self.handover = Handover(self)
        self.loop = TrainLoop(trainer, self.flavor, patches, self.fitting)
        self.data = TrainingData(trainer, self.loop, cohort, padded=self.settings.sync)
        self.evaluation = Evaluation(self)
        self.stock_save = patches.set(trainer, "save_checkpoint", self._save_checkpoint)
        connectors.on_sampler(trainer, patches, self._wrap_sampler)
        connectors.prepare_data_with(self.flavor, patches, self._after_prepare_data)
        connectors.on_resume(trainer, patches, self._choose_checkpoint, self.fitting.restored)
        metrics.sync_metrics_with(
            patches, lambda state: Collectives(cohort, self).of_living("a torchmetrics sync", state)
        )
        cohort.watchers.append(self._on_new_view)

    def open(self) -> None:
        cohort, link, session = self.cohort, self.cohort.link, self.session
        session.jobs += 1
        link.heartbeat_timeout = self.settings.resilience.heartbeat_timeout
        if not cohort.joining:
            cohort.isolated, cohort.remembered, cohort.remembering = False, {}, True
            link.send(Configure(self.settings, str(self.run_dir), self.strategy.run_dir is not None))
            configured = link.wait(Configured)
            cohort.adopt(configured.view)
            if session.local:
                self.run_dir = Path(configured.run_dir)
        own = (cohort.size, torch.initial_seed() % 2**32, int(os.environ.get("PL_GLOBAL_SEED", 0)))
        self.nominal, self.seed, self.sampler_seed = self._agree("the seeds", own)
        self.callbacks.set_logger_versions(self._agree("the loggers", self.callbacks.logger_versions()))

    def loaded(self, stored: dict[str, Any] | None) -> None:
        """A checkpoint has been read. Its clock and its order of samples stay, whatever the cohort is now."""
        if stored is not None and self.trainer.state.fn == "fit":
            self.nominal, self.seed, self.sampler_seed = stored["nominal"], stored["seed"], stored["sampler_seed"]

    def set_up_model(self) -> None:
        """Check that the ranks match, and give them rank 0's state."""
        cohort, device, settings = self.cohort, self.strategy.root_device, self.settings
        self.nominal, self.seed, self.sampler_seed = self._agree(
            "the clock", (self.nominal, self.seed, self.sampler_seed)
        )
        self.signature = signature.of_setup(self.trainer, settings, self.session.jobs)
        signature.compare(cohort, "the model and options", self.signature)
        self.signature |= devices.check(self)
        if settings.nccl:
            timeouts = (max(20.0, 1.5 * settings.resilience.heartbeat_timeout), settings.stall_timeout)
            self.reducer = GroupReducer(cohort, device, PeerGroup(cohort, device, self.session.far_address, timeouts))
        else:
            self.reducer = SharedReducer(cohort, device, in_place=not settings.asynchronous)
        fits = self.trainer.state.fn == "fit"
        momentum = fits and settings.outer.has_momentum
        self.model = OneModel(self.trainer.lightning_module, self.reducer, momentum=momentum)
        if not cohort.joining and (fits or cohort.size > 1):
            self.model.unify(None)

    def finish(self) -> None:
        self.cohort.exchange("the end of the Trainer call", None, regroup=True)
        self.cohort.link.send(JobDone())
        if self._totals.windows and self.cohort.size + len(self._totals.ranks) > 2:
            facts = f"El Che, {self.settings.mode}: {self._totals.windows} windows, recorded in {self.run_dir}"
            rank_zero_info(f"{facts}\n{as_text(self._totals.table())}")

    def close(self) -> None:
        self.cohort.watchers.remove(self._on_new_view)
        self.cohort.policy, self.cohort.remembering = None, False
        self.patches.undo()
        self.data.close()
        if self.reducer is not None:
            self.strategy.momentum = self.momentum()
            self.reducer.close()

    def fall_back(self) -> None:
        """Leave the module and Lightning's counters at the last committed average."""
        if self.fitting.epoch is not None:
            self.fitting.epoch.fall_back()

    def momentum(self) -> torch.Tensor | None:
        if self.reducer is None:
            return None
        return self.reducer.momentum() if self.model.loaded_momentum is None else self.model.loaded_momentum

    @property
    def in_window(self) -> bool:
        return self.fitting.epoch is not None and self.fitting.epoch.windows.active

    @property
    def out_of_step(self) -> bool:
        """Whether the other ranks cannot be counted on to reach the line that this one is at."""
        epoch = self.fitting.epoch
        if epoch is not None and epoch.windows.active:
            return self.cohort.policy is not None and not (epoch.windows.lockstep or epoch.windows.settled)
        return self.evaluation.out_of_step

    @property
    def step_cost(self) -> float:
        costs = self.strategy.progress.costs if self.strategy.progress else ()
        return costs[self.cohort.rank] if len(costs) == self.cohort.size else 0.0

    def warn_once(self, text: str) -> None:
        if text not in self._warned and self.cohort.leads:
            self._warned.add(text)
            warnings.warn(text, stacklevel=2)

    def agree_on_stopping(self) -> None:
        votes = self.cohort.exchange("whether to stop", self.trainer.should_stop, regroup=True)
        self.trainer.should_stop = any(votes.values())

    def unify(self) -> None:
        groups = [group for optimizer in self.trainer.optimizers for group in optimizer.param_groups]
        self.model.unify({id(parameter) for group in groups for parameter in group["params"]})

    def unify_after_segment(self, *, hooks_ran_since: bool) -> None:
        cohort = self.cohort
        if any(
            cohort.exchange(
                "whether the model has changed", hooks_ran_since or self.model.reducer.tensors.outgrown
            ).values()
        ):
            self.unify()
        for averaged in self.callbacks.averaged_models() if not self.settings.sync and cohort.size > 1 else ():
            averaged.load_state_dict(cohort.share("the averaged model", partial(_cpu_state, averaged)))

    def forget_optimizer_state(self) -> None:
        for optimizer in self.trainer.optimizers:
            optimizer.state.clear()
            optimizer.zero_grad()

    def window_ended(self, report: WindowReport, *, log: bool) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        self.cohort.link.saves_if_orphaned = self.session.saves_for_host()
        self._totals.add({name: getattr(report, name) for name in _TOTALS})
        hooks = [hook for callback in trainer.callbacks if (hook := getattr(callback, "on_window_end", None))]
        with self.loop.as_batch_end():
            for hook in hooks:
                hook(trainer, module, report)
            if hasattr(module, "on_window_end"):
                module.on_window_end(report)
        if log and self.cohort.leads and self.cohort.size > 1:
            for logger in trainer.loggers:
                logger.log_metrics(_figures(report), step=self.loop.logged)

    def _agree(self, what: str, own: Any) -> Any:
        return self.cohort.remember(what, own, lambda: self.cohort.share(what, lambda: own))

    def _after_prepare_data(self) -> None:
        self.cohort.exchange("prepare_data", None)

    def _choose_checkpoint(self, path: Any) -> Any:
        """Hosts may resolve "last" differently, or not at all. A joining rank gets its state from the cohort."""
        return None if self.cohort.joining else self.cohort.share("the checkpoint's path", lambda: path)

    def _wrap_sampler(self, injected: Any, training: bool) -> CohortSampler:
        injected.seed = self.sampler_seed
        sampler = CohortSampler(injected, self.seed, pads=not self.trainer.predicting)
        if training:
            sampler.place(self.cohort.rank % self.nominal, self.nominal)
            sampler.muted = True  # Lightning starts to iterate before any plan exists: let it load nothing.
        return sampler

    def _save_checkpoint(self, filepath: Any, weights_only: Any = None, storage_options: Any = None) -> None:
        epoch, request = self.fitting.epoch, (filepath, weights_only, storage_options)
        if epoch is None or not epoch.windows.active:
            if self.evaluation.out_of_step and self.cohort.policy is not None:
                self.cohort.policy("save_checkpoint")
            self.stock_save(*request)
        elif epoch.windows.settled and epoch.windows.lockstep:
            epoch.save_now(*request)
        else:
            epoch.windows.wishes.saves.append(request)

    def _on_new_view(self) -> None:
        if self.cohort.leads and not self._led:
            self.callbacks.take_over(in_epoch=self.strategy.progress is not None and not self.cohort.isolated)
        self._led = self.cohort.leads


def _cpu_state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


def _figures(report: WindowReport) -> dict[str, float]:
    steps, waited = sum(report.steps) or 1, sum(report.wait_seconds)
    figures = {
        "window_size": report.window_size,
        "reduce_seconds": report.reduce_seconds,
        "divergence": max(report.divergence),
        "waiting": waited / ((waited + sum(report.compute_seconds)) or 1.0),
        "ranks": len(report.steps),
        **{f"share_rank{rank}": count / steps for rank, count in enumerate(report.steps)},
    }
    return {f"elche/{name}": float(value) for name, value in figures.items()}
