"""Messages between ranks, over the coordinator's store in memory."""

from types import SimpleNamespace

import pytest
import torch

from lightning_flodl.core.cohort.meetings import Store
from lightning_flodl.core.protocol.messages import Seat, StoreOp, View
from lightning_flodl.core.training.phase import Phase
from lightning_flodl.rank.cohort import CohortHandle, RankLost
from lightning_flodl.rank.group import CohortGroup
from lightning_flodl.rank.store import CohortStore


@pytest.fixture
def ranks():
    kept, view = Store(), View((4, 7), ("a", "b"), (0, 1))
    link = SimpleNamespace(store=lambda *op: kept.apply(StoreOp(*op)))
    cohorts = [CohortHandle(link, Seat(member=member, slot=0, view=view)) for member in view.members]
    groups = [CohortGroup(CohortStore(cohort, "", 5.0), "0", "") for cohort in cohorts]
    return SimpleNamespace(link=link, cohorts=cohorts, groups=groups)


def test_a_lost_sender_ends_the_wait_but_its_last_message_arrives(ranks):
    receiver, sender = ranks.groups
    sender.send([torch.ones(1)], 0, 0)
    ranks.link.store("set", "lost 7")
    receiver.recv([letter := torch.zeros(1)], 1, 0).wait()
    assert letter == 1
    with pytest.raises(RankLost, match="rank 1 on b was lost, and recv"):
        receiver.recv([letter], 1, 0).wait()


def test_a_message_that_does_not_fit_is_an_error(ranks):
    receiver, sender = ranks.groups
    sender.send([torch.ones(3)], 0, 0)
    with pytest.raises(RuntimeError, match=r"recv .*\(2,\).*\(3,\)"):
        receiver.recv([torch.zeros(2)], 1, 0).wait()


def test_a_receive_is_not_waited_for_inside_a_window(ranks):
    work = ranks.groups[0].recv([torch.zeros(1)], 1, 0)
    assert not work.is_completed()
    with ranks.cohorts[0].during(Phase.WINDOW), pytest.raises(RuntimeError, match="recv was called inside a window"):
        work.wait()
