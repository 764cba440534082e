"""Shrinks a checkpoint for sending: the entries that the receiver's module holds already are named, and not sent."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...core.protocol.messages import Struct
from ...rank.frozen import fingerprint, is_opaque
from .types import Checkpoint


class Held(Struct):
    """Stands in a `state_dict` for a tensor that the receiver takes from its own module, in this `dtype`.

    If the module has none of this `shape`, zeros do until a seed brings the cohort's model.
    """

    dtype: torch.dtype
    shape: tuple[int, ...]


def _tensors(state: Mapping[str, object]) -> dict[str, Tensor]:
    tensors = {key: each for key, each in state.items() if isinstance(each, Tensor) and not is_lazy(each)}
    return {key: each for key, each in tensors.items() if each.layout == torch.strided and not each.is_meta}


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to the checkpoint's dtype, since Lightning loads that before it converts the module to its precision."""
    return tensor.to(dtype) if dtype.is_floating_point and not is_opaque(tensor) else tensor


def prints_of(checkpoint: Checkpoint) -> dict[str, tuple[torch.dtype, str]]:
    return {key: (each.dtype, fingerprint(each)) for key, each in _tensors(checkpoint.get("state_dict", {})).items()}


def matching(module: nn.Module, prints: Mapping[str, tuple[torch.dtype, str]]) -> set[str]:
    own = _tensors(module.state_dict())
    return {key for key, (dtype, each) in prints.items() if key in own and fingerprint(_cast(own[key], dtype)) == each}


def keys_of(checkpoint: Checkpoint, tensors: Collection[Tensor]) -> set[str]:
    """The entries that are these very tensors, of which a tied one has several, and those that are quantized."""
    places = {each.untyped_storage().data_ptr() for each in tensors if not is_opaque(each)}
    entries = _tensors(checkpoint["state_dict"]).items()
    return {key for key, each in entries if is_opaque(each) or each.untyped_storage().data_ptr() in places}


def without(checkpoint: Checkpoint, keys: Collection[str]) -> Checkpoint:
    if not keys:
        return checkpoint
    state = checkpoint["state_dict"].copy()
    if hasattr(state, "__dict__"):  # torch keeps the modules' versions there.
        vars(state).update(vars(checkpoint["state_dict"]))
    state.update({key: Held(state[key].dtype, tuple(state[key].shape)) for key in keys})
    return checkpoint | {"state_dict": state}


def complete(checkpoint: Checkpoint, module: nn.Module) -> Checkpoint:
    state = checkpoint.get("state_dict", {})
    own = _tensors(module.state_dict())
    for key, entry in list(state.items()):
        if isinstance(entry, Held):
            fits = key in own and own[key].shape == entry.shape
            state[key] = _cast(own[key], entry.dtype) if fits else torch.zeros(entry.shape, dtype=entry.dtype)
    return checkpoint
