"""Which device a rank runs on, and whether the cohort's devices suit its mode."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import torch

from ..sidecar.config import DEVICES
from .saving import is_local

if TYPE_CHECKING:
    from .run import Run


def assigned(chosen: list[torch.device]) -> list[torch.device]:
    """This host's devices: those of `--devices` under a launcher, and otherwise the Trainer's."""
    names = os.environ.get(DEVICES)
    if not names or not chosen:
        return chosen
    kind = chosen[0].type
    usual = [torch.device(kind) if kind == "cpu" else torch.device(kind, slot) for slot in range(len(names.split(",")))]
    return [usual[slot] if name == "auto" else torch.device(name) for slot, name in enumerate(names.split(","))]


def check_own(device: torch.device, accelerator_is_cpu: bool) -> None:
    if device.type != "cuda":
        return
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(
            f"There is no device {device}: this host shows {count} CUDA device(s). Name ones that exist, such as "
            "--devices cuda:0,cpu, and check CUDA_VISIBLE_DEVICES."
        )
    if accelerator_is_cpu:
        raise ValueError(
            f'This rank was given {device}, and the script asks for the CPU. Use Trainer(accelerator="auto").'
        )


def check(run: Run) -> dict[str, str]:
    """Returns what a joining rank must match."""
    cohort, settings, device = run.cohort, run.settings, run.strategy.root_device
    ratios = settings.pacing.ratios
    if ratios is not None and len(ratios) != cohort.size and not cohort.joining and run.session.jobs == 1:
        raise ValueError(
            f"Pacing(ratios={list(ratios)}) has {len(ratios)} shares for {cohort.size} ranks. Give one per rank."
        )
    if not settings.nccl:
        return {}
    kinds = cohort.exchange("the devices", device.type)
    if len(set(kinds.values())) > 1:
        listed = ", ".join(f"{cohort.name(member)} has {kind}" for member, kind in kinds.items())
        raise ValueError(
            f'mode="{settings.mode}" needs every rank on a GPU, or none: {listed}. '
            f'Use mode="{settings.mode.replace("nccl", "cpu")}", which mixes them.'
        )
    neighbours = run.strategy.parallel_devices
    if device.type == "cuda" and len(set(neighbours)) < len(neighbours):
        # NCCL refuses two ranks on one card, unless it takes them for separate hosts and uses sockets.
        os.environ.setdefault("NCCL_HOSTID", f"{run.session.run}-{cohort.member}")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if len(set(cohort.view.nodes)) == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return {f'the kind of device (mode="{settings.mode}" cannot mix them)': device.type}


def local_root(trainer: Any) -> str:
    """The run folder is written by a sidecar, which knows no remote file system."""
    return trainer.default_root_dir if is_local(trainer.default_root_dir) else os.getcwd()
