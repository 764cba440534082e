"""Holds the parts of the clock that outlast an epoch, and the record that the ranks' clocks exchange."""

from ...core.protocol.messages import Struct
from ...engine.dealing import Dealing
from ...engine.progress import Progress
from ..lightning.train_loop import TrainLoop
from .dial import Dial
from .hand_counts import Estimate, HandCounts
from .manual import Habit, Manual
from .schedulers import Schedulers
from .signs import Signs


class Clockwork:
    """Holds the parts of the clock that last for a whole fit. Each epoch's `TrainerClock` is built on them."""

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
        """The ticks that this process has been through in the fit before the epoch of `progress` began.

        The number is negative if the process was resumed within that epoch.
        """
        if self._first_tick is None:
            self._first_tick = progress.logged_step
        return progress.first_logged - self._first_tick


class ClockReading(Struct):
    """Tells the other ranks where this rank's clock stands at a segment's end.

    The rank's last step has brought it as far as `stepped_to`. With `has_own_count`, its sign has shown a counter of
    the script's own, and that counter stands at the tick `own_count`.
    """

    estimate: Estimate
    habit: Habit | None
    stepped_to: int
    shown: int
    sign: str
    has_own_count: bool
    own_count: int
    wishes_equal: bool
