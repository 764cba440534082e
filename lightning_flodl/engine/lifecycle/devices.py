"""Chooses the device that a rank runs on, and checks that the cohort's devices suit its mode."""

import logging
import os
from collections.abc import Sequence

import torch

from ...core.options import Settings
from ...rank import unpickling
from ...rank.kernel_check import problem_with
from ...sidecar.config import DEVICES, MICRO_BATCH, UNUSABLE
from .session import Session

log = logging.getLogger(__name__)


class UnusableDevice(Exception):
    """Says that a rank's card does not work, as when this build of torch cannot drive it."""


def assigned(chosen: list[torch.device]) -> list[torch.device]:
    """This host's devices: those of `--devices` under a launcher, and otherwise the Trainer's that can be used."""
    names = os.environ.get(DEVICES)
    if not names or not chosen:
        unusable = os.environ.get(UNUSABLE, "").split(",")
        return [device for device in chosen if str(device) not in unusable] or chosen
    kind = "cuda" if any(device.type == "cuda" for device in chosen) else chosen[0].type
    usual = [torch.device(kind) if kind == "cpu" else torch.device(kind, slot) for slot in range(len(names.split(",")))]
    return [usual[slot] if name == "auto" else torch.device(name) for slot, name in enumerate(names.split(","))]


def from_first_usable(chosen: list[torch.device]) -> list[torch.device]:
    """Drop the devices that do not work from the front of the list.

    The script's own process is a rank that the run cannot do without, so it takes the first device that works. The
    ranks that it starts learn of the dropped ones from a variable. If none works, the first one is refused later.
    """
    problems: dict[str, str] = {}
    for device in chosen:
        problem = problem_with(device)
        if not problem:
            break
        problems[str(device)] = problem
    else:
        return chosen
    for name, problem in problems.items():
        log.warning("flodl: the run goes on without %s. %s", name, problem)
        os.environ[UNUSABLE] = ",".join(problems)
    return assigned(chosen)


def micro_batch(sizes: tuple[int | None, ...], session: Session) -> int | None:
    """This rank's `micro_batch`. The host's `--micro-batch` wins over the script's `sizes`.

    A list of sizes goes by the ranks that the run began with, or by this host's ranks.
    """
    seat = session.seat
    if given := os.environ.get(MICRO_BATCH):
        return int(given) or None
    if len(sizes) == 1:
        return sizes[0]
    rank = seat.view.members.index(seat.member)
    nodes = seat.view.nodes
    has_one_each = len(sizes) in (len(nodes), nodes.count(nodes[rank]))
    if seat.joining or (session.has_resumed and not has_one_each):  # Nothing says which of those ranks it is like.
        return min(filter(None, sizes), default=None)
    if not has_one_each:
        raise ValueError(f"micro_batch={list(sizes)} has {len(sizes)} sizes for {len(nodes)} ranks. Give one per rank.")
    return sizes[rank if len(sizes) == len(nodes) else seat.slot]


def take(device: torch.device, session: Session) -> None:
    """Run a kernel on this rank's device, before the rank first meets the others. If that fails, the rank leaves."""
    exists = device.type != "cuda" or (device.index or 0) < torch.cuda.device_count()
    if exists and device != session.device and (problem := problem_with(device)):
        raise UnusableDevice(problem)
    session.device = device
    unpickling.use_device(device)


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


def check(
    device: torch.device, neighbours: Sequence[torch.device], session: Session, settings: Settings
) -> dict[str, str]:
    """Check that the ranks and their devices suit the settings. Returns what a joining rank must match.

    `neighbours` are the devices of all ranks on this host.
    """
    cohort = session.cohort
    ratios = settings.pacing.ratios
    seated = len(session.seat.view.members)
    is_first_cohort = not (cohort.joining or session.has_resumed)
    if ratios is not None and len(ratios) != seated and is_first_cohort and session.jobs == 1:
        raise ValueError(
            f"Pacing(ratios={list(ratios)}) has {len(ratios)} shares for {seated} ranks. Give one per rank."
        )
    if not settings.nccl:
        return {}
    kinds = cohort.exchange("the kinds of devices", device.type)
    if any(kind != device.type for kind in kinds.values()):
        listed = ", ".join(f"{cohort.name(member)} has {kind}" for member, kind in kinds.items())
        raise ValueError(
            f'mode="{settings.mode}" needs every rank on a GPU, or none: {listed}. '
            f'Use mode="{settings.mode.replace("nccl", "cpu")}", which mixes them.'
        )
    if device.type == "cuda" and len(set(neighbours)) < len(neighbours):
        # NCCL refuses two ranks on one card, unless it takes them for separate hosts and uses sockets.
        os.environ.setdefault("NCCL_HOSTID", f"{session.run}-{cohort.member}")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")
        if len(set(cohort.view.nodes)) == 1:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return {f'the kind of device (mode="{settings.mode}" cannot mix them)': device.type}
