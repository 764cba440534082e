"""Checks that all ranks pass collections of the same structure to `self.all_gather`.

That method makes one call per tensor, so a rank with a shorter list would stop early.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import cast

import numpy as np
import torch.distributed as dist
from torch import Tensor

from ....engine.overrides import Overrides
from ....rank.group import UNEQUAL_STEPS
from ...lightning.other_trainers import is_in_cohort
from ...lightning.types import LightningModule, Trainer

# The keys under which a collection holds something to gather, each with its own outline. None stands for a leaf.
Outline = dict[str, "Outline"] | None


def outline(data: object) -> Outline:
    if isinstance(data, (Tensor, np.ndarray, Number)):
        return None
    if dataclasses.is_dataclass(data):
        data = {field.name: getattr(data, field.name, None) for field in dataclasses.fields(data)}
    listed = enumerate(data) if isinstance(data, Sequence) and not isinstance(data, (str, bytes)) else ()
    items = data.items() if isinstance(data, Mapping) else listed
    return {repr(key): inner for key, value in items if (inner := outline(value)) != {}}


def difference(outlines: Sequence[Outline], path: str = "data") -> str:
    """The first place at which the ranks' outlines differ, in words."""
    keys = [None if each is None else list(each) for each in outlines]
    if any(each != keys[0] for each in keys):
        counts = ["a tensor" if each is None else f"{len(each)} items" for each in keys]
        shown = counts if len(set(counts)) > 1 else [f"the keys {', '.join(each or ())}" for each in keys]
        return f"{path} has " + ", ".join(f"{text} on rank {rank}" for rank, text in enumerate(shown))
    inner = (difference([each[key] for each in outlines if each], f"{path}[{key}]") for key in keys[0] or ())
    return next(filter(None, inner), "")


def check(module_class: type[LightningModule], overrides: Overrides) -> None:
    """Have the ranks compare their collections before `all_gather`. Another Trainer's modules pass through."""
    stock: Callable[..., object] = module_class.all_gather

    @functools.wraps(stock)
    def all_gather(
        self: LightningModule, data: object, group: dist.ProcessGroup | None = None, sync_grads: bool = False
    ) -> object:
        trainer = cast(Trainer, self.trainer)
        if not isinstance(data, Tensor) and is_in_cohort(trainer) and trainer.world_size > 1 and dist.is_initialized():
            outlines: list[Outline] = [None] * dist.get_world_size(group)
            dist.all_gather_object(outlines, outline(data), group)
            if text := difference(outlines):
                raise RuntimeError(f"self.all_gather needs collections that match, and {text}. {UNEQUAL_STEPS}")
        return stock(self, data, group, sync_grads)

    overrides.patch(module_class, "all_gather", all_gather)
