"""Plans for round steps at the coordinator: values of `global_step`, such as multiples of 10, that a rank must show.

It chooses each rank's grain, and keeps the steps that the rank needs for them before a stop. Within a segment a rank
that falls behind its round steps catches up by itself. Only the last window must be planned.
"""

from collections.abc import Mapping

from ..pacing.cadence import MAX_RATIO
from ..protocol.messages import Ticks
from .round_steps import GRAINS, NO_GRAIN, Scale

# A segment that is longer counts as this many ticks.
_LONG_SEGMENT = 1000
# A rank may need this many steps in the last window: for a round step, the one before it, and the stop.
MOST_KEPT = 3


class Rounding:
    """Chooses, for one segment, which round values of `global_step` each rank is fast enough to show.

    `grains` has each member's grain: the number whose multiples it shows.
    """

    def __init__(self, ticks: Ticks) -> None:
        self.grains: dict[int, int] = {}
        self._stop = ticks.stop
        self._scale = Scale(ticks.global_step - ticks.tick * ticks.steps_per_tick, ticks.steps_per_tick)
        last = int(min(ticks.stop, ticks.tick + _LONG_SEGMENT))
        self._steps = (last - ticks.tick) * ticks.nominal
        self._counts = {grain: len(self._to_show(grain, ticks.tick, last)) for grain in GRAINS}

    def choose_grains(self, costs: Mapping[int, float]) -> None:
        """Give each member the finest grain for which its speed gives it enough steps."""
        speed = sum(1 / cost for cost in costs.values())
        for member, cost in costs.items():
            steps = self._steps / cost / speed + 1e-9
            self.grains[member] = next((grain for grain in GRAINS if self._counts[grain] <= steps), NO_GRAIN)

    def before_stop(self, member: int, shown: int) -> list[int]:
        """The ticks that the member has yet to show for its round steps, after the one that it has `shown`."""
        return self._to_show(self.grains[member], shown, int(self._stop))

    def _to_show(self, grain: int, shown: int, stop: int) -> list[int]:
        """List the ticks to show for this grain. If there are any, the stop is one, so that a step follows the last."""
        ticks = self._scale.round_ticks(grain, shown, stop)
        return sorted({*ticks, stop} - {shown}) if ticks else []

    def must_be_last(self, costs: Mapping[int, float], shown: Mapping[int, int], after: float) -> bool:
        """Whether the steps that are left `after` this window could not keep all ranks busy while one catches up."""
        slowest = max(costs.values())
        work_in_a_step = sum(min(slowest / cost, MAX_RATIO) for cost in costs.values())
        if after >= MOST_KEPT * work_in_a_step:
            return False
        for member, cost in costs.items():
            later = len(self.before_stop(member, shown[member]))
            needed = min(MOST_KEPT, later)
            if after < max(needed * work_in_a_step * cost / slowest, len(costs) * needed):
                return True
        return False
