"""Counts an epoch's progress in ticks. A tick is the work of one optimizer step under DDP."""

from ...core.protocol.messages import Counting, Ticks
from ..dealing import Dealing
from ..progress import Extent, Progress


class Clock:
    """Follows the cohort's ticks through one epoch. A driver extends it to move its own counters and schedulers.

    In a segment the clock `is_exact` if this rank takes every tick. The rank `has_own_batches` if it reads a stream to
    its end, so that its own place in that stream is DDP's.
    """

    def __init__(self, progress: Progress, extent: Extent, dealing: Dealing) -> None:
        self.progress = progress
        self.extent = extent
        self.dealing = dealing
        self.is_exact = True
        self.has_own_batches = not extent.dealt

    @property
    def global_step(self) -> int:
        return self.progress.step

    @property
    def can_pause(self) -> bool:
        """Whether a window may end after the last step. It may not while the script is accumulating by hand."""
        return True

    @property
    def wants_pause(self) -> bool:
        """Whether the ranks should meet soon, because this one has learned something about the script."""
        return self.dealing.has_news

    def ticks(self, stop: float) -> Ticks:
        """Describes, for the coordinator, a segment that ends at the tick `stop`."""
        progress = self.progress
        return Ticks(
            nominal=progress.nominal,
            tick=progress.tick,
            stop=stop,
            earlier=progress.first_logged,
            global_step=self.global_step,
            tallies=progress.tallies,
        )

    def counting(self) -> Counting:
        return Counting(shown=self.progress.tick, sign=self.dealing.binding_sign)

    def share_of_fit(self, tick: float) -> float:
        """How much of the whole fit is done at this tick, or 0 if its length is unknown."""
        return 0.0

    def begin_segment(self, stop: float, *, is_exact: bool) -> None:
        self.is_exact = is_exact

    def end_segment(self) -> None:
        """All ranks have the segment's last average."""

    def set_grain(self, grain: int) -> None:
        """The next window has room for this rank to show each multiple of `grain` once."""

    def hand_in(self) -> tuple[int, ...]:
        """How often the script has stepped its optimizers and each scheduler by hand since the last snapshot."""
        return ()

    def averaged(self, tick: int) -> None:
        """All ranks' steps up to this tick are in the average."""

    def advance(self, tick: int) -> None:
        """Move forward to this tick, and never back."""
        self.progress.tick = max(self.progress.tick, tick)

    def go_back(self, tick: int) -> None:
        """Set an exact clock back to this tick, because the steps after it will be taken again."""
        self.progress.tick = min(self.progress.tick, tick)

    def fit_counts_to_tick(self) -> None:
        """The progress is about to be saved inside a window, so all counts in it must be those of its tick."""

    def finish_epoch(self) -> None:
        self.progress.finished = True
