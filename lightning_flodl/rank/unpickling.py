"""Unpickles what other ranks send. A tensor from a GPU that this rank does not have comes to the rank's own device.

The senders are authenticated ranks of the same run.
"""

import io
import pickle
from typing import Any

import torch

from . import torch_internals

_own_device = torch.device("cpu")


def use_device(device: torch.device) -> None:
    global _own_device
    _own_device = device


def _place(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Choose a storage's device, as `map_location`. With None, torch puts it on the device that the sender had."""
    sent = torch.device(location)
    if sent.type != "cuda":
        return None
    if _own_device.type != "cuda":
        return storage
    return None if (sent.index or 0) < torch.cuda.device_count() else storage.to(device=_own_device)


def _load_storage(data: bytes) -> object:
    return torch.load(io.BytesIO(data), map_location=_place, weights_only=False)  # type: ignore[arg-type]


class Unpickler(pickle.Unpickler):
    """Unpickles as usual, but puts a tensor on this rank's own device if the rank lacks the sender's GPU."""

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return _load_storage if found is torch_internals.load_storage else found


def loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()
