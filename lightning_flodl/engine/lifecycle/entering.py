"""Gets a process into a cohort, whether our launcher has started it, torchrun, SLURM, MPI or plain `python`."""

import os
import re
import sys
from dataclasses import dataclass

import torch

from ...sidecar import config
from ...wire import linux
from . import devices
from .session import Session
from .sidecars import Sidecars, from_agent

_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE")
# For each starter, the variables for the rank, the number of ranks, the rank on its host, and the host's number.
_STARTERS = (
    ("RANK", "WORLD_SIZE", config.SLOT, "NODE_RANK"),
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_RANK"),
    ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID", "SLURM_NODEID"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "NODE_RANK"),
)


def counted_here(node: int) -> int | None:
    """How many processes torchrun, MPI or SLURM says that it has started on this host."""
    return next((int(os.environ[name]) for name in _LOCAL_SIZES if name in os.environ), None) or _slurm_tasks_here(node)


def _slurm_tasks_here(node: int) -> int | None:
    """SLURM writes tasks per node as "2(x3),1"."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed)
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return counts[node] if node < len(counts) else int(os.environ.get("SLURM_NTASKS_PER_NODE", 0)) or None


@dataclass(frozen=True)
class Start:
    """Says where this process stands among those that were started with it. By default it is the only one."""

    rank: int = 0
    size: int = 1
    slot: int = 0
    node: int = 0

    @classmethod
    def of_process(cls) -> "Start":
        # In a shell that SLURM has opened, the script is started once, whatever the job's number of tasks is.
        is_shell = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
        for rank, size, slot, node in _STARTERS:
            if {rank, size, slot} <= os.environ.keys() and not (is_shell and rank.startswith("SLURM")):
                host = os.environ.get(node) or os.environ.get("NODE_RANK", "0")
                return cls(int(os.environ[rank]), int(os.environ[size]), int(os.environ[slot]), int(host))
        return cls()

    @property
    def main_address(self) -> str:
        """The first host. SLURM lists hosts as in "gpu[07-09,12],cpu1"."""
        if address := os.environ.get("MASTER_ADDR"):
            return address
        if hosts := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST"):
            return re.sub(r"\[([^],-]*)[^]]*]", r"\1", hosts).partition(",")[0]
        raise ValueError("The ranks are on several hosts. Set MASTER_ADDR to the address of rank 0's host on each.")

    @property
    def main_port(self) -> int:
        """It only tells apart the runs on one host."""
        return int(os.environ.get("MASTER_PORT", 0))

    def global_rank(self) -> int:
        return self.rank

    def node_rank(self) -> int:
        return self.node


def host_devices(chosen: list[torch.device]) -> list[torch.device]:
    """The device of each of this host's ranks. Whoever has started several of them decides how many there are."""
    start = Start.of_process()
    if start.size == 1 or config.SLOT in os.environ:
        return devices.assigned(chosen)
    here = min(counted_here(start.node) or len(chosen), start.size)
    if chosen[0].type == "cpu" and len(set(chosen)) == 1:
        return chosen[:1] * max(here, start.slot + 1)
    if max(here, start.slot + 1) > len(chosen):
        raise ValueError(
            f"This host has more ranks than its {len(chosen)} device(s). Start one task for each device, and let every "
            "task see all of the host's GPUs: under SLURM, use --gpus-per-node, not --gpus-per-task."
        )
    return chosen[:here]


def enter(chosen: list[torch.device], patience: float) -> Session:
    """Take this process's seat in a cohort. Under plain `python`, start a rank on each other `chosen` device."""
    start = Start.of_process()
    access = from_agent()
    sidecars = None
    if access is None:
        is_external = start.size > 1
        own = host_devices(chosen) if is_external else devices.from_first_usable(chosen)
        hosts = -(-start.size // len(own))
        sidecars = Sidecars(start, [str(device) for device in own], hosts, external=is_external)
        access = sidecars.open(start.slot, start.size if is_external else len(own), lambda _: (_own_command(), None))
    session = Session(access, sidecars if start.slot == 0 else None, patience)
    if session.cohort.size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, linux.usable_cores() // len(host_devices(chosen))))
    return session


def _own_command() -> list[str]:
    main = sys.modules["__main__"]
    if main.__spec__ is not None:
        return [sys.executable, "-m", main.__spec__.name, *sys.argv[1:]]
    if not os.path.isfile(script := getattr(main, "__file__", "")):
        raise ValueError(
            "Each further device gets a process that runs the script again, and this code is not in a file. Put it in "
            "a script, or use devices=1."
        )
    return [sys.executable, script, *sys.argv[1:]]
