"""Which device a rank runs on, and whether the cohort's devices suit its mode."""

import os

import torch

from ...core.options import Settings
from ...rank.cohort import Record
from ...sidecar.config import DEVICES, MICRO_BATCH
from ..lightning.types import Trainer
from .session import Session


class DeviceKind(Record):
    name: str


def assigned(chosen: list[torch.device]) -> list[torch.device]:
    """This host's devices: those of `--devices` under a launcher, and otherwise the Trainer's."""
    names = os.environ.get(DEVICES)
    if not names or not chosen:
        return chosen
    kind = chosen[0].type
    usual = [torch.device(kind) if kind == "cpu" else torch.device(kind, slot) for slot in range(len(names.split(",")))]
    return [usual[slot] if name == "auto" else torch.device(name) for slot, name in enumerate(names.split(","))]


def micro_batch(sizes: tuple[int | None, ...], session: Session) -> int | None:
    """The host's `--micro-batch` wins. A list goes by the ranks that the run began with, or by this host's."""
    seat = session.seat
    if given := os.environ.get(MICRO_BATCH):
        return int(given) or None
    if len(sizes) == 1:
        return sizes[0]
    if seat.joining:  # Nothing says which of those ranks it is like.
        return min(filter(None, sizes), default=None)
    rank, nodes = seat.view.members.index(seat.member), seat.view.nodes
    if len(sizes) not in (len(nodes), nodes.count(nodes[rank])):
        raise ValueError(f"micro_batch={list(sizes)} has {len(sizes)} sizes for {len(nodes)} ranks. Give one per rank.")
    return sizes[rank if len(sizes) == len(nodes) else seat.slot]


def check_own(device: torch.device, accelerator_is_cpu: bool) -> None:
    if device.type != "cuda":
        return
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise ValueError(
            f"There is no device {device}: this host shows {count} CUDA device(s). Name ones that exist, such as "
            "--devices cuda:0,cpu, and check CUDA_VISIBLE_DEVICES (on ROCm, HIP_VISIBLE_DEVICES too)."
        )
    if accelerator_is_cpu:
        raise ValueError(f'This rank has {device}, and the script asks for the CPU. Use Trainer(accelerator="auto").')


def check(trainer: Trainer, session: Session, settings: Settings) -> dict[str, str]:
    """Returns what a joining rank must match."""
    cohort, device = session.cohort, trainer.strategy.root_device
    ratios = settings.pacing.ratios
    if ratios is not None and len(ratios) != cohort.size and not cohort.joining and session.jobs == 1:
        raise ValueError(
            f"Pacing(ratios={list(ratios)}) has {len(ratios)} shares for {cohort.size} ranks. Give one per rank."
        )
    if not settings.nccl:
        return {}
    kinds = cohort.exchange(DeviceKind(device.type))
    if any(kind.name != device.type for kind in kinds.values()):
        listed = ", ".join(f"{cohort.name(member)} has {kind.name}" for member, kind in kinds.items())
        raise ValueError(
            f'mode="{settings.mode}" needs every rank on a GPU, or none: {listed}. '
            f'Use mode="{settings.mode.replace("nccl", "cpu")}", which mixes them.'
        )
    neighbours = getattr(trainer.strategy, "parallel_devices", ())
    if device.type == "cuda" and len(set(neighbours)) < len(neighbours):
        # NCCL refuses two ranks on one card, unless it takes them for separate hosts and uses sockets.
        os.environ.setdefault("NCCL_HOSTID", f"{session.run}-{cohort.member}")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if len(set(cohort.view.nodes)) == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return {f'the kind of device (mode="{settings.mode}" cannot mix them)': device.type}
