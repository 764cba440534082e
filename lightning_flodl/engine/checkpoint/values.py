"""Copies, compares and measures the nested values that checkpoints hold."""

import copy
from collections import Counter
from contextlib import suppress
from typing import TypeVar, cast

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves

_T = TypeVar("_T")
LEFT_OUT = object()
# About what a file takes for a tensor or a number, besides its values.
_BYTES_PER_TENSOR = 256
_BYTES_PER_VALUE = 9


def plain(value: object) -> object:
    """A copy in types that `torch.load(weights_only=True)` takes, or LEFT_OUT if there can be none.

    A dict only loses the entries that have no such copy.
    """
    if isinstance(value, np.generic | np.ndarray):
        return plain(value.tolist())
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if type(value.detach()) is Tensor else LEFT_OUT
    if isinstance(value, dict):
        items = {plain(key): plain(each) for key, each in value.items()}
        kept = {key: each for key, each in items.items() if LEFT_OUT is not key and LEFT_OUT is not each}
        return Counter(kept) if isinstance(value, Counter) else kept
    if isinstance(value, list | tuple):
        parts = [plain(each) for each in value]
        if any(each is LEFT_OUT for each in parts):
            return LEFT_OUT
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    return value if type(value) in (float, bool, str, type(None)) else LEFT_OUT


def copied(value: _T) -> _T:
    """A deep copy with its tensors on the CPU. What cannot be copied is shared."""
    tensors = {id(each): each for each in tree_leaves(value) if isinstance(each, Tensor)}
    known = {key: each.detach().to("cpu", copy=True) for key, each in tensors.items()}
    with suppress(Exception):
        return copy.deepcopy(value, known)
    return value


def leaves(value: object) -> list[object]:
    return tree_leaves(value)


def size_of(value: object) -> int:
    """Roughly how many bytes the value takes in a file."""
    total = 0
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor | np.ndarray):
            total += _BYTES_PER_TENSOR + cast(int, np.prod(leaf.shape)) * leaf.itemsize
        else:
            total += len(leaf) if isinstance(leaf, str | bytes) else _BYTES_PER_VALUE
    return int(total)


def are_same(ours: object, theirs: object) -> bool:
    """Whether two nested values are equal. False also where that cannot be told."""
    our_leaves, our_form = tree_flatten(ours)
    their_leaves, their_form = tree_flatten(theirs)
    with suppress(Exception):
        return our_form == their_form and all(map(_is_same_leaf, our_leaves, their_leaves))
    return False


def _is_same_leaf(ours: object, theirs: object) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return ours.cpu().equal(theirs.cpu())
    is_same_shape = getattr(ours, "shape", ()) == getattr(theirs, "shape", ())  # A comparison would broadcast.
    return is_same_shape and bool(np.all(ours == theirs))
