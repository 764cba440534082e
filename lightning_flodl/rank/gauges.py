"""Reads what a rank's device is, and how much of its memory the rank has used."""

import platform
from dataclasses import dataclass
from functools import cache

import torch

from ..wire import linux


@dataclass(frozen=True)
class Gauge:
    """A device's name, the most memory that the rank has used on it, and how much it has, in bytes.

    For a CPU rank, `peak` is of the process's resident memory, and `capacity` is the host's or its container's.
    """

    name: str
    peak: int
    capacity: int


@cache
def _processor() -> str:
    return linux.processor_model() or f"{platform.machine()} CPU"


@cache
def _capacity() -> int:
    return linux.total_memory()


def read(device: torch.device) -> Gauge:
    """Take a reading, without waiting for the device."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Gauge(card.name, torch.cuda.max_memory_reserved(device), card.total_memory)
    return Gauge(_processor(), linux.peak_memory(), _capacity())
