"""Loads a checkpoint on every rank, also on the hosts that lack its file."""

import uuid
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from ...core.protocol.messages import Discard
from ...rank import bulk
from ...rank.cohort import CohortHandle
from ...wire import files
from . import held
from .types import Checkpoint


def load_everywhere(
    cohort: CohortHandle, module: torch.nn.Module, path: str | Path, load: Callable[[str | Path], Checkpoint]
) -> Checkpoint:
    """Every rank gets what rank 0's file holds. Unless all have that file, they are sent what their modules lack."""
    local = files.local_path(path)
    if len(set(cohort.view.nodes)) == 1 or local is None:
        return load(str(local) if local else path)
    digest = files.digest(local)
    digests = list(cohort.exchange("the checkpoint's hashes", digest).values())
    if digests[0] is None or len(set(digests)) == 1:
        return load(str(local))
    own = cache(partial(load, str(local)))
    has_file = digest == digests[0]
    offered = cohort.share("the checkpoint's fingerprints", lambda: held.prints_of(own()))
    own_keys = set(offered) if has_file else held.matching(module, offered)
    ranks = cohort.exchange("the checkpoint's tensors that ranks hold", own_keys).values()

    def put() -> str:
        key = f"the checkpoint {local.name} ({uuid.uuid4().hex[:8]})"
        bulk.put(cohort.link, [key], held.without(own(), set.intersection(*ranks)))
        return key

    key = cohort.share("the checkpoint", put)
    checkpoint = own() if has_file else held.complete(bulk.get(cohort.link, key, last=False), module)
    cohort.meet("after loading a checkpoint")
    cohort.link.send(Discard(key))
    return checkpoint
