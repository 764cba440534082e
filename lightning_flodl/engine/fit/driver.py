"""Declares what the engine asks of its driver, the code that takes the steps."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from torch import Tensor

from ...core.protocol import messages
from ...core.report import WindowReport


class Backup(Protocol):
    """What a rank has logged so far, taken at a window's end. It is packed once the device has finished."""

    def pack(self, epoch: int) -> messages.MetricBackup: ...


class Driver:
    """Answers the engine's questions during one epoch. The defaults suit a plain loop with no hooks."""

    # As a segment begins.

    def needs_last_step(self, *, ends_epoch: bool, has_stepped: bool) -> bool:
        """Whether this rank must have a step in the segment's last window."""
        return False

    def projects_after_average(self) -> bool:
        """Whether, if each step is averaged, all that the script does to its weights comes after that average."""
        return False

    def weighs_by_loss(self) -> bool:
        """Whether a slice's share goes into its loss, so that all ranks count alike in the average."""
        return False

    def seconds_left(self) -> float | None:
        """The time after which the fit ends, if there is one."""
        return None

    def for_recovery(self) -> messages.Progress:
        """What a recovery file needs beside the segment's averages."""
        return {}

    def due_at(self) -> float:
        """When the segment should end early, on the monotonic clock."""
        return math.inf

    def looks_at_averages(self) -> bool:
        """Whether `window_ended` runs code that must see the average, and may change it."""
        return False

    def stepping(self, stepped: Callable[[], None]) -> AbstractContextManager[None]:
        """Encloses the segment's steps. `stepped` must be called in each, right after the optimizer's step."""
        return nullcontext()

    # Between two steps.

    def is_stopping(self) -> bool:
        """Whether the script has asked for no further step."""
        return False

    def skips_epoch(self) -> bool:
        """Whether the script has asked to skip the rest of the epoch."""
        return False

    def step_outlasted_window(self) -> None:
        """The last step's hooks have gone on after its window was handed in."""

    # At a window's end.

    def loss(self) -> Tensor | None:
        """The last step's loss, for the guard and the record."""
        return None

    def take_backup(self, window: int, *, stepped: bool) -> Backup | None:
        """What the other ranks should inherit if this one is lost."""
        return None

    def window_ended(self, report: WindowReport) -> None:
        """Called on all ranks together, once the window is committed."""
