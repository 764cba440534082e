"""What a rank's device is, and how much of its memory the rank has used."""

import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch


@dataclass(frozen=True)
class Gauge:
    """In bytes. For a CPU rank they are the process's resident memory and the host's."""

    name: str
    peak: int
    capacity: int


def _field(path: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.+)$", Path(path).read_text(), re.MULTILINE)
    return found[1] if found else ""


@cache
def _processor() -> str:
    """ARM's kernels give no model."""
    return _field("/proc/cpuinfo", "model name") or f"{platform.machine()} CPU"


def read(device: torch.device) -> Gauge:
    """It does not wait for the device."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return Gauge(card.name, torch.cuda.max_memory_reserved(device), card.total_memory)
    # Not `ru_maxrss`, which a process inherits from the one that started it. A sandbox's kernel may keep no peak.
    peak = _field("/proc/self/status", "VmHWM").removesuffix("kB")
    used = int(peak) * 1024 if peak else psutil.Process().memory_info().rss
    return Gauge(_processor(), used, psutil.virtual_memory().total)
