"""Keeps track of streams that are not dealt but stay with their ranks: who reads which, and where each stands.

It refuses a resume or a change of ranks that such streams cannot follow.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from ...core.errors import STREAM_FIX
from ...core.pacing.ledger import LedgerState
from ...engine.progress import Anchor, Progress
from ...rank.cohort import CohortHandle
from ..lightning import loaders
from ..lightning.train_loop import TrainLoop
from ..patches.script import following
from .streams import Stream, anchor_for, still_needed


class RankStreams:
    """Starts each epoch of the ranks' own streams in one `fit`, and checks that their shards fit the cohort.

    `asked` says whether the last request for the loaders read the number of ranks.
    """

    def __init__(self, loop: TrainLoop, cohort: CohortHandle, *, allow_data_loss: bool) -> None:
        self._loop = loop
        self._cohort = cohort
        self.allowed = allow_data_loss
        self.asked = False
        self._first_for: tuple[int, ...] = ()
        self._loaded: Anchor | None = None
        self._states_are_foreign = False

    def restore(self, progress: Progress) -> None:
        """Have the loaders load this rank's own state. Lightning would give every rank that of rank 0's loaders."""
        self._states_are_foreign = len(progress.anchors) != self._cohort.size
        if not self._states_are_foreign:
            anchor = anchor_for(progress, self._cohort.rank)
            self._loop.load_with(anchor[1] if anchor else [])
            self._loaded = anchor

    def check_follows(self, streams: Sequence[Iterable[object]]) -> None:
        """Raise if the ranks have changed and a stream keeps its old shard, which overlaps another or leaves a gap.

        It runs after each request for the loaders.
        """
        cohort = self._cohort
        self._first_for = self._first_for or cohort.view.members
        unchanged = self.allowed or (self._first_for == cohort.view.members and not cohort.joining)
        own = unchanged or self._follow(streams)
        if not all(cohort.exchange("the verdicts on the streams", own).values()):
            what = "This rank cannot join" if cohort.joining else "Ranks have come or gone"
            raise ValueError(
                f"{what}: the training stream does not ask for the world size when it is made or read, so it would "
                "keep its old shard, and samples would be repeated or left out. Make it in `train_dataloader`, from "
                f"the rank and the world size as they are then. {STREAM_FIX}"
            )

    def _follow(self, streams: Sequence[Iterable[object]]) -> bool:
        """Whether the streams follow the world size. One that has stored a size goes by that, whatever it asks."""
        kept = {size for stream in streams for size in following.kept_sizes(stream)}
        if self.asked:
            return kept <= {1, self._cohort.size}
        return not kept and all(map(following.asks_as_it_starts, streams))

    def refuse_to_resume(self, progress: Progress) -> None:
        if not (progress.finished or self.allowed):
            count = progress.ledger.cursor
            raise ValueError(
                f"The checkpoint stands in the middle of epoch {progress.epoch}, in which {count} rank(s) each read a "
                f"stream of their own, and there are {self._cohort.size} now. Resume on {count}, with the same "
                f"loader. {STREAM_FIX}"
            )

    def begin(self, stream: Stream, progress: Progress, readers: tuple[int, ...]) -> list[float]:
        """Returns the lengths of the streams."""
        ledger = progress.ledger
        count = len(readers)
        loaded = self._loaded
        self._loaded = None
        if ledger.offsets and ledger.cursor != count:
            self.refuse_to_resume(progress)
        if ledger.cursor != count:
            progress.ledger = LedgerState(ledger.done, count, tuple(range(count)), samples=ledger.samples)
        number = readers.index(self._cohort.member)
        if loaded and (progress.finished or not progress.anchors):  # From the end of the epoch before.
            loaded = (0, loaded[1])
        elif stream.is_stateful and self._states_are_foreign:  # As under DDP, rank 0's state stands for this rank's.
            loaded = (dict(progress.ledger.offsets).get(number, 0), [])
        if len(progress.anchors) != count:
            progress.anchors = ((),) * count if stream.is_stateful else ()
        progress.readers = readers
        self._states_are_foreign = False
        length = loaders.own_length(self._loop.fetcher.combined_loader)
        stream.begin_epoch(progress, number, length, loaded)
        own = (math.inf if length is None else length, stream.first_anchor())
        ranks = self._cohort.exchange("the streams' starts", own)
        keep_anchors(progress, {member: anchor for member, (_, anchor) in ranks.items()})
        lengths = {member: length for member, (length, _) in ranks.items()}
        return [lengths.get(member, math.inf) for member in readers]


def keep_anchors(progress: Progress, anchors: Mapping[int, Anchor | None]) -> None:
    offsets = dict(progress.ledger.offsets)
    known = list(progress.anchors)
    for number, member in enumerate(progress.readers if known else ()):
        if (anchor := anchors.get(member)) is not None:
            earlier = (each for each in known[number] if each[0] < anchor[0])
            known[number] = tuple(still_needed([*earlier, anchor], offsets.get(number, 0)))
    progress.anchors = tuple(known)
