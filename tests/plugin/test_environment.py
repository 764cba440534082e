"""Who a rank takes itself for, under each way to start."""

import os
from types import SimpleNamespace

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_flodl import ElCheEnvironment, ElCheStrategy
from lightning_flodl.core.protocol.messages import Seat, View
from lightning_flodl.engine.lifecycle import session as sessions
from lightning_flodl.rank.cohort import CohortHandle

PLACE = {"RANK": 4, "WORLD_SIZE": 5, "LOCAL_RANK": 1}
AGENT = PLACE | {"FLODL_SLOT": 1, "NODE_RANK": 2}
TORCHRUN = PLACE | {"TORCHELASTIC_RUN_ID": "run", "GROUP_RANK": 2, "LOCAL_WORLD_SIZE": 2}
SLURM = {"SLURM_NTASKS": 5, "SLURM_NTASKS_PER_NODE": 2, "SLURM_PROCID": 4, "SLURM_LOCALID": 1, "SLURM_NODEID": 2}


@pytest.fixture
def started(monkeypatch):
    """Makes the environment of a process that has just these variables."""
    monkeypatch.setattr(rank_zero_only, "rank", 0, raising=False)

    def make(variables, outer=None):
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in variables.items()})
        return ElCheEnvironment(outer)

    return make


def place(environment):
    return environment.global_rank(), environment.world_size(), environment.local_rank(), environment.node_rank()


def test_only_rank_0_may_start_the_others(started):
    class Wrong(LightningEnvironment):
        creates_processes_externally = False

    started({"LOCAL_RANK": 1})
    trainer = Trainer(accelerator="cpu", devices=2, strategy=ElCheStrategy(), plugins=[Wrong()], barebones=True)
    with pytest.raises(RuntimeError, match="Unset LOCAL_RANK"):
        trainer.fit(BoringModel())


def test_a_plain_script_starts_its_own_ranks(started):
    environment = started({})
    environment.set_world_size(3)
    assert place(environment) == (0, 3, 0, 0) and environment.placement(3, 1) == (3, 1, 3)
    assert not environment.creates_processes_externally and not environment.detect()


@pytest.mark.parametrize("variables", [AGENT, TORCHRUN, SLURM], ids=["agent", "torchrun", "slurm"])
def test_a_launcher_says_who_the_rank_is_whatever_lightning_works_out(started, variables):
    environment = started(variables)
    environment.set_world_size(6)
    environment.set_global_rank(5)
    environment.validate_settings(num_devices=7, num_nodes=1)
    assert place(environment) == (4, 5, 1, 2) and rank_zero_only.rank == 4
    assert environment.creates_processes_externally and environment.detect() == (variables is AGENT)


def test_once_the_cohort_has_formed_the_rank_follows_it(started, monkeypatch):
    environment = started(AGENT)
    cohort = CohortHandle(None, Seat(member=7, slot=1, view=View((3, 7), ("a", "b"), (0, 1))))
    monkeypatch.setattr(sessions, "current", lambda: SimpleNamespace(cohort=cohort, slot=1))
    assert place(environment) == (1, 2, 1, 1)
    cohort.adopt(View((7,), ("b",), (0,)))
    assert place(environment) == (0, 1, 1, 0)


def test_lightning_requeues_a_slurm_task_but_not_a_rank_of_our_agent(started):
    assert isinstance(task := started(SLURM), SLURMEnvironment) and task.auto_requeue
    assert not started(SLURM, SLURMEnvironment(auto_requeue=False)).auto_requeue
    rank = started(SLURM | AGENT | {"RANK": 3})
    assert not isinstance(rank, SLURMEnvironment) and rank.global_rank() == 3


@pytest.mark.parametrize(
    ("variables", "here"),
    [
        (TORCHRUN, 2),
        (SLURM | {"SLURM_TASKS_PER_NODE": "1(x2),3"}, 3),
        (SLURM | {"SLURM_TASKS_PER_NODE": "1(x2),3", "SLURM_STEP_TASKS_PER_NODE": "2(x2),1", "SLURM_LOCALID": 0}, 1),
    ],
)
def test_hosts_may_have_different_numbers_of_ranks(started, variables, here):
    ranks_here, hosts, ranks = started(variables).placement(devices=8, nodes=1)
    assert (ranks_here, ranks) == (here, 5) and hosts > 1
