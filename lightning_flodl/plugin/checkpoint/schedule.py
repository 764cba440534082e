"""Saves and restores learning rates and schedulers' states, for a resume that has no optimizer to take them from."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from ...engine.checkpoint.values import plain
from ...engine.progress import Progress, decode, encode as as_text
from ..clock.clock import TrainerClock
from ..lightning.types import Trainer

KEY = "schedule"
_MOST_CHARACTERS = 2**22 // 3  # A mebibyte, as text.
# The keys of a group that are not stored: its parameters, and the choice of kernels, which belongs to the device.
_NOT_SCHEDULED = {"params", "param_names", "fused", "foreach", "capturable"}


def encode(trainer: Trainer) -> str:
    """The optimizers' options and the schedulers' states, as text for the coordinator."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    options = [{name: each[name] for name in each.keys() - _NOT_SCHEDULED} for each in groups]
    with suppress(Exception):  # A scheduler that has no state to give must not end a run that saves nothing.
        text = as_text(plain((options, [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs])))
        return text if len(text) < _MOST_CHARACTERS else ""
    return ""


@dataclass(frozen=True)
class Schedule:
    """Holds the learning rates and the schedulers' states of a recovery file, and brings them up to the clock.

    They are as they stood when the file's segment began: at `tick`, and under manual optimization after `counts` of
    calls.
    """

    text: str
    tick: int
    counts: tuple[int, ...]

    @classmethod
    def of(cls, stored: Mapping[str, object], progress: Progress) -> "Schedule":
        return cls(str(stored.get(KEY, "")), progress.scheduled, progress.counts)

    def restore(self, clock: TrainerClock) -> None:
        """Bring the schedulers to the clock: from their stored state, or else from the start of the fit."""
        trainer = clock.loop.trainer
        progress = clock.progress
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            if not load(trainer, self.text):
                _replay(trainer, progress)
                return
            for tick in range(self.tick + 1, progress.tick + 1) if clock.manual is None else ():
                clock.loop.step_schedulers("step", int(min(tick * progress.accumulate, clock.extent.batches)))
            progress.counts = (sum(progress.counts[:1]), *self.counts[1:])
            clock.hand.catch_up_by_tallies()


def load(trainer: Trainer, text: str) -> bool:
    """Load what `encode` has made, and return whether that was possible.

    It is not if there is no text, as in a file of release 0.2.0, or if the text is from other groups of parameters.
    """
    if not text:
        return False
    stored = decode(text)
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    if [len(groups), len(trainer.lr_scheduler_configs)] != list(map(len, stored)):
        return False
    for group, options in zip(groups, stored[0], strict=True):
        for name, value in options.items():
            held = group.get(name)
            group[name] = held.copy_(value) if isinstance(held, torch.Tensor) else value
    for config, state in zip(trainer.lr_scheduler_configs, stored[1], strict=True):
        config.scheduler.load_state_dict(config.scheduler.state_dict() | state)
    return True


def _replay(trainer: Trainer, progress: Progress) -> None:
    for config in trainer.lr_scheduler_configs:
        steps = progress.logged_step if config.interval == "step" else progress.epoch
        for _ in range(0 if config.reduce_on_plateau else steps // config.frequency):
            config.scheduler.step()  # type: ignore[call-arg]
