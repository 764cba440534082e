"""Decides whether a fit's batches are dealt to the ranks by speed, or in equal numbers as under DDP.

Under `deal="auto"`, a sign in the script turns dealing by speed into equal steps.
"""

from collections.abc import Callable, Iterable

from ..core.errors import needs_its_ranks
from ..core.options import Settings
from ..rank.cohort import CohortHandle


class Dealing:
    """Keeps track of how one fit is dealt, and of any sign that the script needs equal steps.

    A sign is a clause that says what the script did. All ranks have one `sign`, or none. This rank may have `seen` one
    that the others have yet to hear of. With `has_own_count`, that one has shown a counter of the script's own.

    Where the ranks' own `streams_end`, a fast rank would idle through steps that the script waits for. It then
    `wishes_equal` steps, which cost no time there, and which bind the ranks to nothing.

    A sign `is_binding` except in a dry run: it ties the fit to its number of ranks. `say` prints a line on rank 0.
    """

    def __init__(self, settings: Settings, cohort: CohortHandle, say: Callable[[str], None]) -> None:
        self.is_binding = True
        self.sign = ""
        self.seen = ""
        self.has_own_count = False
        self.streams_end = False
        self.wishes_equal = False
        self._has_wished = False
        self.slices = settings.slices
        self._settings = settings
        self._cohort = cohort
        self.say = say

    @property
    def heeds_signs(self) -> bool:
        return self._settings.pacing.deal == "auto" and not (self.sign or self.seen)

    @property
    def is_equal(self) -> bool:
        """Whether each rank is to take DDP's batches, as long as the cohort has DDP's ranks."""
        is_asked_for = self._settings.sync or self._settings.pacing.deal == "equal"
        return not self.slices and (is_asked_for or self._has_wished or bool(self.sign))

    @property
    def has_news(self) -> bool:
        """Whether this rank has a new sign or wish, which the other ranks should hear of at once."""
        return bool(self.seen) or self.wishes_equal != self._has_wished

    @property
    def pads(self) -> bool:
        """Whether an epoch keeps DDP's padding."""
        return self.is_equal or self.slices

    @property
    def binding_sign(self) -> str:
        """The sign that the coordinator is told of. With one, it ends the run when a rank is lost."""
        return (self.sign or self.seen) if self.is_binding else ""

    def notice(self, sign: str, *, is_own_count: bool = False) -> None:
        if self.heeds_signs:
            self.seen = sign
            self.has_own_count = is_own_count

    def agree(self, signs: Iterable[str]) -> bool:
        """Take the first of the ranks' signs. Returns whether the fit has one only now."""
        sign = next(filter(None, signs), "")
        if self.sign or not sign or self._settings.pacing.deal != "auto":
            return False
        self.sign = sign
        self.seen = ""
        if self._cohort.size > 1 and not self._settings.sync and not self._cohort.joining:
            self.say(
                f"El Che: every rank now takes DDP's steps, at the slowest one's pace, because {sign}. To get the "
                'speed back, use Pacing(deal="samples"), or Pacing(deal="batches") if ranks may count differently.'
            )
        return True

    def agree_on_wish(self, wishes: Iterable[bool]) -> bool:
        """Adopt any rank's wish for equal steps. Returns whether the wish is new to the fit."""
        is_new = any(wishes) and not self._has_wished
        if is_new:
            self.wishes_equal = True
            self._has_wished = True
        return is_new

    def check_start(self, nominal: int) -> None:
        """Refuse to resume a fit that has a sign on another number of ranks, since it would only stop again."""
        if self.sign and self.is_binding and self._cohort.size != nominal:
            raise ValueError(needs_its_ranks(self.sign, nominal, self._cohort.size))
