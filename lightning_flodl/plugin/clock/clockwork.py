"""The parts of the clock that outlast an epoch, and what the ranks' clocks tell each other."""

from ...rank.cohort import Record
from ..lightning.train_loop import TrainLoop
from .dealing import Dealing
from .dial import Dial
from .hand_counts import Estimate, HandCounts
from .manual import Habit, Manual
from .progress import Progress
from .schedulers import Schedulers
from .signs import Signs


class Clockwork:
    """One fit's."""

    def __init__(self, loop: TrainLoop, dealing: Dealing, schedulers: Schedulers) -> None:
        self.loop = loop
        self.dealing = dealing
        self.schedulers = schedulers
        self.dial = Dial()
        self.hand = HandCounts()
        self.signs = Signs(dealing, self.dial, loop.callbacks)
        self.manual = None if loop.trainer.lightning_module.automatic_optimization else Manual(self.hand)
        self._first_tick: int | None = None

    def ticks_before(self, progress: Progress) -> int:
        """Those that this process has been through before that epoch began. A resume within it makes them negative."""
        if self._first_tick is None:
            self._first_tick = progress.first_logged + progress.tick
        return progress.first_logged - self._first_tick


class ClockReading(Record):
    """What a rank's clock tells the others at a segment's end. Its last step has brought it as far as `stepped_to`.

    A counter of the script's own, if its sign `has_own_count`, stands at the tick `own_count`.
    """

    estimate: Estimate
    habit: Habit | None
    stepped_to: int
    shown: int
    sign: str
    has_own_count: bool
    own_count: int
    wishes_equal: bool
