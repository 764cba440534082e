"""Tells the user whether the data are dealt, and the run record what became of each epoch's samples."""

import math
from collections.abc import Callable, Sequence
from typing import cast

from ...core.options import Settings
from ...core.protocol.messages import Account
from ...rank.cohort import CohortHandle
from ..dealing import Dealing
from ..progress import Progress
from .batch_list import EpochList
from .leased import LeasedSources
from .sources import Dealt, Source


def announce(source: Source | None, dealing: Dealing, cohort: CohortHandle, settings: Settings) -> None:
    is_equal = dealing.is_equal
    how = "in slices by speed" if settings.slices else "in turn" if is_equal else "by speed"
    if isinstance(source, Dealt):
        text = f"the training data are dealt {how}: {len(source.steps):,} steps an epoch, over all ranks."
    elif isinstance(source, LeasedSources):
        text = f"the training data are dealt {how}: {source.sources:,} sources."
    else:
        idles = "" if is_equal else "a fast rank idles once its own has ended, and "
        lost = "costs its samples" if settings.resilience.allow_data_loss else "ends the run"
        text = (
            f"the training data are not dealt: each rank keeps its own stream, so {idles}a lost rank {lost}. To have "
            "them dealt, use one plain DataLoader, over `Shards` or over a dataset with indices."
        )
    if cohort.size > 1 or not isinstance(source, Dealt):
        dealing.say(f"El Che: {text}")


def counter(
    source: Source, progress: Progress, cohort: CohortHandle, lengths: Sequence[float] = ()
) -> Callable[[], Account]:
    """Makes a function that counts the epoch's samples. It works after the epoch, when the source's list is gone.

    `lengths` are those of the ranks' own streams, if they have such.
    """
    steps = cast(EpochList, source.steps) if isinstance(source, Dealt) else None
    kind = "list" if steps is not None else "shards" if isinstance(source, LeasedSources) else "streams"

    def count() -> Account:
        samples = progress.ledger.samples if steps is None else steps.samples_in(progress.ledger)
        skipped = _skipped(lengths, progress, cohort) if kind == "streams" else 0
        return Account(epoch=progress.epoch, data=kind, samples=samples, skipped=skipped, complete=progress.finished)

    return count


def _skipped(lengths: Sequence[float], progress: Progress, cohort: CohortHandle) -> int | None:
    """Estimates the samples that lost ranks left unread, by the mean size of the batches that were read."""
    ledger = progress.ledger
    offsets = dict(progress.ledger.offsets)
    lost = [number for number in ledger.open if progress.readers[number] not in cohort.view.members]
    batches = sum((lengths[n] if n < len(lengths) else math.inf) - offsets.get(n, 0) for n in lost)
    return None if batches == math.inf else round(batches * ledger.samples / max(1, sum(offsets.values())))
