"""Loads a checkpoint on every rank, also on the hosts that lack its file."""

import uuid
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from ...core.protocol.messages import Discard
from ...rank import bulk
from ...rank.cohort import Cohort, Record
from ...wire import files
from . import held
from .types import Checkpoint


class CheckpointHash(Record):
    """Carries the hash of the checkpoint file on a rank's host, or None if the file is not there."""

    digest: str | None


class CheckpointPrints(Record):
    """Carries the dtype and the fingerprint of the model's tensors in rank 0's checkpoint."""

    prints: dict[str, tuple[torch.dtype, str]]


class KeysHeld(Record):
    """Names the checkpoint's tensors that a rank has already, and so need not be sent."""

    keys: set[str]


class CheckpointPut(Record):
    """Tells the ranks under which key the coordinator has what they lack of the checkpoint."""

    key: str


class CheckpointGot(Record):
    """Marks the meeting after which all ranks have the checkpoint, so that the coordinator may discard it."""


def load_everywhere(
    cohort: Cohort, module: torch.nn.Module, path: str | Path, load: Callable[[str | Path], Checkpoint]
) -> Checkpoint:
    """Every rank gets what rank 0's file holds. Unless all have that file, they are sent what their modules lack."""
    local = files.local_path(path)
    if len(set(cohort.view.nodes)) == 1 or local is None:
        return load(str(local) if local else path)
    digest = files.digest(local)
    digests = [each.digest for each in cohort.exchange(CheckpointHash(digest)).values()]
    if digests[0] is None or len(set(digests)) == 1:
        return load(str(local))
    own = cache(partial(load, str(local)))
    has_file = digest == digests[0]
    offered = cohort.share(CheckpointPrints, lambda: CheckpointPrints(held.prints_of(own()))).prints
    ranks = cohort.exchange(KeysHeld(set(offered) if has_file else held.matching(module, offered))).values()

    def put() -> CheckpointPut:
        key = f"the checkpoint {local.name} ({uuid.uuid4().hex[:8]})"
        bulk.put(cohort.link, [key], held.without(own(), set.intersection(*(each.keys for each in ranks))))
        return CheckpointPut(key)

    key = cohort.share(CheckpointPut, put).key
    checkpoint = own() if has_file else held.complete(bulk.get(cohort.link, key, last=False), module)
    cohort.exchange(CheckpointGot())
    cohort.link.send(Discard(key))
    return checkpoint
