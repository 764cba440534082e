"""Gives all ranks one list for an epoch: drawn afresh, or the one that a checkpoint or a running cohort stands in."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ...core.cohort.handshake import exemption
from ...core.coordinator import LIST
from ...rank.cohort import CohortHandle
from ..progress import Progress, encode
from . import batch_list, dataloaders, packing
from .batch_list import EpochList
from .own_sampler import OwnShards
from .pooling import Pool
from .sampler import CohortSampler

Pair = tuple[dataloaders.Loader, CohortSampler]
# A shuffle puts so many batches in order once in half a billion times.
_ORDERED_BATCHES = 12


def _length(loader: dataloaders.Loader) -> float:
    return math.inf if (length := dataloaders.sized_len(loader)) is None else length


def _limited(length: float, limit: float) -> float:
    """As Lightning applies `limit_train_batches`."""
    return min(length, limit) if isinstance(limit, int) else length if length == math.inf else int(length * limit)


def _share(total: float, parts: int) -> float:
    return total if total == math.inf else -(-int(total) // parts)


def _spelled_out_digest(steps: EpochList) -> str:
    """The hash in checkpoints of releases up to 0.2.0."""
    return hashlib.blake2b(repr(list(steps)).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True)
class Limits:
    """Says how much of its loaders an epoch takes. By default that is all of them.

    The `combination` of several loaders is "min_size", "max_size" or "max_size_cycle". `stated` limits their stated
    length, to a number of batches or by a share. `most` gives the batches at which the driver ends an epoch.
    """

    combination: str = "max_size_cycle"
    stated: float = 1.0
    most: Callable[[], float] = lambda: math.inf


class Dealer:
    """Draws each epoch's list of batches from one set of loaders, and has the ranks agree on it.

    `length` is the epoch's number of batches for each of the `nominal` ranks, as the loaders state it.
    """

    def __init__(self, cohort: CohortHandle, pairs: Sequence[Pair], nominal: int, limits: Limits) -> None:
        self._cohort = cohort
        self._pairs = pairs
        self._mode = limits.combination
        self._most = limits.most
        limit = limits.stated
        self._pools: dict[int, Pool | OwnShards] = {}
        lengths = [_length(loader) for loader, _ in pairs]
        pooled = [number for number, (loader, _) in enumerate(pairs) if dataloaders.has_own_batch_sampler(loader)]
        for number, (_, sampler) in enumerate(pairs):
            if isinstance(sampler, OwnShards):
                self._pools[number] = sampler
                lengths[number] = _share(sampler.batches, nominal)
        pooled = [number for number in pooled if number not in self._pools]
        ranks = cohort.exchange("the loaders' lengths", lengths).values() if pooled else ()
        totals = {number: sum(each[number] for each in ranks) for number in pooled}
        for number, total in totals.items():
            # A limit counts the cohort's batches, so a rank with many makes up for one with few.
            most = min(lengths[number], limit * nominal) if isinstance(limit, int) else lengths[number]
            self._pools[number] = Pool(cohort, *pairs[number], most)
            lengths[number] = _share(total * cohort.size, len(ranks) * nominal)
        self.pools = bool(self._pools)
        self.length = (min if self._mode == "min_size" else max)(_limited(length, limit) for length in lengths)
        self._repeatable = not self.pools and all(sampler.user_sampler is None for _, sampler in pairs)

    def begin(self, progress: Progress, *, padded: bool, resumed: bool, strict: bool) -> EpochList:
        """With `strict`, a resumed epoch whose list cannot be had again is an error."""
        self._rewind(progress)
        steps = self._draw(progress, padded=padded, alone=False)
        if resumed and progress.drawn is not None:
            steps = EpochList.from_stored(progress.drawn)
        elif resumed and progress.digest and progress.ledger.done and not progress.finished:
            steps = self._find_again(progress, steps, strict=strict)
        agreed = agree_on_list(self._cohort, steps)
        progress.digest = agreed.digest
        once = [packing.has_each_once(agreed.loaders[number], self._pairs[number][1].samples) for number in self._pools]
        progress.divided = any(once) and all(once)
        # The user's samplers may have a state or randomness that we cannot restore.
        progress.drawn = None if self._repeatable else agreed.to_stored()
        if progress.drawn is not None:
            self._cohort.share("the epoch's list for a recovery file", partial(self._keep, progress))
        return agreed

    def is_in_order(self, steps: EpochList, nominal: int) -> bool:
        """Whether a sampler of the script's own gives rank 0 its samples front to back, though it does not say so."""
        rows = steps.table[steps.bounds[:-1:nominal][:_ORDERED_BATCHES]]
        for number in self._pools if len(rows) == _ORDERED_BATCHES else ():
            if isinstance(batches := steps.loaders[number], packing.Packed) and (rows[:, number] >= 0).all():
                firsts = batches.values[batches.bounds[rows[:, number]]]
                if (np.diff(firsts) > 0).all():
                    return True
        return False

    def join(self, progress: Progress, *, padded: bool) -> EpochList:
        """A joining rank's best guess. If it is wrong, `agree_on_list` brings the cohort's."""
        if progress.drawn is not None:
            return EpochList.from_stored(progress.drawn)
        self._rewind(progress)
        return self._draw(progress, padded=padded, alone=True) if self._repeatable else batch_list.EMPTY

    def _keep(self, progress: Progress) -> None:
        self._cohort.link.store("set", LIST, encode({progress.digest: progress.drawn}).encode())

    def _rewind(self, progress: Progress) -> None:
        generators = [generator for _, sampler in self._pairs if (generator := sampler.generator_in_use) is not None]
        if generators and not progress.generators:
            own = tuple(generator.get_state().tolist() for generator in generators)
            progress.generators = self._cohort.share("the samplers' generators", lambda: own)
        for generator, state in zip(generators, progress.generators, strict=False):
            generator.set_state(torch.tensor(state, dtype=torch.uint8))
        for _, sampler in self._pairs:
            sampler.set_epoch(progress.epoch)

    def _draw(self, progress: Progress, *, padded: bool, alone: bool) -> EpochList:
        drawn = [
            self._pools[number].draw(progress.seed, progress.nominal)
            if number in self._pools and (not alone or isinstance(sampler, OwnShards))
            else batch_list.draw_alone(loader, sampler, progress, padded=padded)
            for number, (loader, sampler) in enumerate(self._pairs)
        ]
        limit = self.length if self.pools else self._most()
        return batch_list.arrange(drawn, self._mode, None if limit == math.inf else int(limit), progress.accumulate)

    def _find_again(self, progress: Progress, drawn: EpochList, *, strict: bool) -> EpochList:
        def candidates() -> Iterator[EpochList]:
            yield drawn
            for padded in (False, True):  # It may have been drawn in another mode.
                self._rewind(progress)
                yield self._draw(progress, padded=padded, alone=True)

        for steps in candidates():
            if progress.digest == (steps.digest if len(progress.digest) > 16 else _spelled_out_digest(steps)):
                return steps
        if strict:
            raise ValueError(
                f"The checkpoint stands in the middle of epoch {progress.epoch}, and the sampler does not draw that "
                "epoch as it did then, so the rest would repeat some samples and miss others. Resume with the same "
                f"sampler, or from an epoch's end. {exemption('samples')}"
            )
        return drawn


def agree_on_list(cohort: CohortHandle, steps: EpochList) -> EpochList:
    """A sampler with randomness of its own, which we cannot seed, gets rank 0's list."""
    if set(cohort.exchange("the hashes of the epoch's list", steps.digest).values()) == {steps.digest}:
        return steps
    return cohort.share("the epoch's list", lambda: steps)
