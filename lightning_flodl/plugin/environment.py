"""The ClusterEnvironment: who this rank is, before the cohort has formed and as it changes."""

import os
from typing import ClassVar, cast

from lightning_utilities.core.rank_zero import rank_zero_only
from typing_extensions import Self

from ..engine.lifecycle import entering, session as sessions
from ..sidecar import config
from .lightning.flavor import Flavor
from .lightning.types import ClusterEnvironment

_DETECTED = ("TorchElasticEnvironment", "SLURMEnvironment", "LSFEnvironment", "MPIEnvironment", "LightningEnvironment")


def _started_by_agent() -> bool:
    return config.SLOT in os.environ


class EnvironmentBase(ClusterEnvironment):
    """Wraps the environment that Lightning would have used, which says where the process was started."""

    flavor: ClassVar[Flavor]

    def __new__(cls, outer: ClusterEnvironment | None = None) -> Self:
        slurm = cls.flavor.get("plugins.environments:SLURMEnvironment")
        in_job = isinstance(outer, slurm) if outer is not None else slurm.detect()
        # Lightning requeues only for an instance of SLURMEnvironment.
        kind = type(cls.__name__, (cls, slurm), {}) if in_job and not _started_by_agent() else cls
        return cast(Self, object.__new__(kind))

    def __init__(self, outer: ClusterEnvironment | None = None) -> None:
        if outer is None:
            kinds = (self.flavor.get(f"plugins.environments:{name}") for name in _DETECTED)
            outer = next(kind for kind in kinds if kind.detect())()
        self._outer: ClusterEnvironment = outer
        self.auto_requeue = getattr(outer, "auto_requeue", False)
        self.requeue_signal = getattr(outer, "requeue_signal", None)

    @staticmethod
    def detect() -> bool:
        return _started_by_agent()

    @property
    def creates_processes_externally(self) -> bool:
        return self._outer.creates_processes_externally

    @property
    def main_address(self) -> str:
        return self._outer.main_address

    @property
    def main_port(self) -> int:
        return self._outer.main_port

    def world_size(self) -> int:
        if session := sessions.current():
            return session.cohort.size
        return int(os.environ["WORLD_SIZE"]) if _started_by_agent() else self._outer.world_size()

    def global_rank(self) -> int:
        if session := sessions.current():
            return session.cohort.rank
        return int(os.environ["RANK"]) if _started_by_agent() else self._outer.global_rank()

    def local_rank(self) -> int:
        # Lightning asks at every step, and the process's environment is slow to read.
        if session := sessions.current():
            return session.slot
        return int(os.environ[config.SLOT]) if _started_by_agent() else self._outer.local_rank()

    def node_rank(self) -> int:
        if session := sessions.current():
            return session.cohort.view.nodes[session.cohort.rank]
        return int(os.environ["NODE_RANK"]) if _started_by_agent() else self._outer.node_rank()

    def set_world_size(self, size: int) -> None:
        self._outer.set_world_size(size)

    def set_global_rank(self, rank: int) -> None:
        self._outer.set_global_rank(rank)
        rank_zero_only.rank = self.global_rank()  # type: ignore[attr-defined]

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Hosts may differ in their number of devices."""

    def teardown(self) -> None:
        """The cohort outlasts a Trainer call."""

    def placement(self, devices: int, nodes: int) -> tuple[int, int, int]:
        """The ranks on this host, the hosts (at least), and all ranks, when no launcher of ours has said so."""
        if not self.creates_processes_externally:
            return devices, nodes, devices * nodes
        ranks = self._outer.world_size()
        here = min(entering.counted_here(self.node_rank()) or devices, ranks)
        starter = type(self._outer).__name__.removesuffix("Environment")
        too_few = here < devices and ranks in (here, here * nodes)  # Hosts that differ cannot all match `devices`.
        if too_few or self.local_rank() >= here:
            started = here if too_few else f"more than {here}"
            raise ValueError(
                f"The Trainer has devices={devices}, and {starter} started {started} task(s) on this host. Start one "
                "task for each device (srun --ntasks-per-node, torchrun --nproc-per-node), or change `devices`."
            )
        if nodes > 1 and here == ranks:
            raise ValueError(
                f"The Trainer has num_nodes={nodes}, and {starter} started all {ranks} task(s) on one host. Start "
                "them on more hosts, or leave `num_nodes` out."
            )
        return here, -(-ranks // here), ranks
