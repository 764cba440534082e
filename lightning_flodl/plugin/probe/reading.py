"""Finds out how a probed fit's data are dealt, and how long those of them are that state no length."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...core.probe.dealing import SeenStream, with_streams
from ...core.probe.findings import Work
from ...engine.loaders.leased import LeasedSources
from ...engine.loaders.sampler import sampler_of
from ...engine.progress import Progress
from ..loaders.data import TrainingData
from ..loaders.streams import Stream
from ..patches.script import following


class Reading:
    """Notes how long the probed fit's epochs and streams turn out to be, and adds that to the forecast's `Work`."""

    def __init__(self, data: TrainingData) -> None:
        self._data = data
        self._streams: dict[int, SeenStream] = {}
        self._epoch_steps = math.inf

    def note_epoch(self, progress: Progress) -> None:
        """Note the lengths that an epoch has shown, once it has ended or the probe has cut it short."""
        if not isinstance(self._data.source, Stream):
            if progress.finished and progress.ledger.done:
                self._epoch_steps = progress.ledger.done
            return
        offsets = dict(progress.ledger.offsets)
        for number, (member, length) in enumerate(zip(progress.readers, self._data.lengths, strict=False)):
            is_stated = length < math.inf
            steps = math.ceil((length if is_stated else offsets.get(number, 0)) / progress.accumulate)
            ended = is_stated or number not in progress.ledger.open
            earlier = self._streams.get(member, SeenStream(0, ended=False))
            if (steps, ended) > (earlier.steps, earlier.ended):  # A stream may have nothing to give a second time.
                self._streams[member] = SeenStream(steps, ended)

    def add_to(self, work: Work, members: Sequence[int]) -> Work:
        """`members` are those that the probe began with, in the order of their ranks."""
        source = self._data.source
        if isinstance(source, LeasedSources):
            return replace(work, epoch_steps=min(work.epoch_steps, self._epoch_steps), sources=source.sources)
        if not isinstance(source, Stream):
            return work
        work = with_streams(work, [self._streams.get(member, SeenStream(0, ended=False)) for member in members])
        if work.streams_may_end or len(members) == 1:
            return work
        loaders = self._data.loop.fetcher.combined_loader.flattened
        return replace(work, needs_all_ranks=not all(self._is_divided(each, len(members)) for each in loaders))

    def _is_divided(self, loader: Iterable[object], ranks: int) -> bool:
        """Whether the loader goes by the world size, so that fewer ranks would still read all the data."""
        if self._data.rank_streams.asked or sampler_of(loader) is not None or ranks in following.kept_sizes(loader):
            return True
        return following.asks_as_it_starts(loader)
