"""How a rank joins a running fit, with ranks that are threads and a driver that notes what it is given."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_flodl.core.options import Averaging, Settings
from lightning_flodl.core.protocol.messages import SENDER_LOST
from lightning_flodl.engine.lifecycle.handover import Handover
from lightning_flodl.engine.lifecycle.start_up import StartUp
from lightning_flodl.engine.model.model import CohortModel
from lightning_flodl.engine.model.trained import Trained
from lightning_flodl.engine.progress import Extent, Progress
from lightning_flodl.rank.bulk import TransferFailed
from lightning_flodl.rank.link import Halt
from tests.rank.threads import CPU, SECONDS, Run

SETTINGS, OUTER = Settings(averaging=Averaging(outer=lambda each: torch.optim.SGD(each, 1.0, 0.5))).split_outer()
EXTENT = Extent(steps=20, batches=10, ticks=10, dealt=True)


class Rank:
    """One rank and its driver. The model's weights begin as the member's number plus 1.

    On a rank that joins, `given` has what the driver got, and `hooks` runs once it has the model.
    """

    def __init__(self, cohort, width=4):
        self.cohort = cohort
        self.tick = 0
        self.given = None
        self.agreed_among = []
        self.hooks = lambda: None
        self.module = nn.Module()
        self.module.weight = nn.Parameter(torch.full((width,), cohort.member + 1.0))
        optimizer = torch.optim.SGD(self.module.parameters(), 0.1)
        self.model = CohortModel(Trained(self.module, CPU, lambda: [optimizer]), cohort, SETTINGS, OUTER, "")
        start_up = StartUp(SimpleNamespace(cohort=cohort, seat=cohort.link.seat, jobs=1, can_be_joined=True))
        start_up.begin()
        self.handover = Handover(self, self.model, start_up)

    @property
    def weight(self):
        return self.module.weight.unique().item()

    def broadcast(self, hook, value):
        """In this hook, the script broadcasts rank 0's value."""
        self.cohort.running_hook = lambda: hook
        return self.cohort.broadcast("broadcast", 0, lambda: self.cohort.collect("broadcast", value)[0])

    def train_a_segment(self):
        self.tick += 1
        self.module.weight.data += 10
        self.model.unify_trained()
        self.handover.admit(Progress(nominal=2, seed=0, sampler_seed=0, tick=self.tick), EXTENT)

    def signature(self):
        return {"the width": str(len(self.module.weight))}

    def take_early(self):
        return f"early from member {self.cohort.member} at tick {self.tick}"

    def take_rest(self):
        return self.cohort.collect("a gather of the script's", f"rest at tick {self.tick}", needs=None)

    def join(self):
        with self.handover.joining() as arrival:
            self.tick = arrival.progress.tick
            self.handover.get_model()
            self.given = SimpleNamespace(early=arrival.early, rest=arrival.rest, weight=self.weight)
            self.hooks()
        return arrival.progress, arrival.extent

    def agree_on_data(self):
        self.agreed_among.append(self.cohort.collect("the members", self.cohort.member, needs=None))


class Fit:
    """A fit that has begun on two `ranks`, whose script has broadcast a name in its set-up."""

    def __init__(self):
        self.run = Run(2, SETTINGS)
        self.ranks = [Rank(cohort) for cohort in self.run.cohorts]
        self.each(lambda rank: rank.broadcast("setup", f"name {rank.cohort.member}"))
        self.each(lambda rank: rank.model.unify_trained())
        self.each(lambda rank: rank.handover.describe())

    def each(self, work):
        return self.run.each(work, self.ranks)

    def begin_epoch(self, *values):
        self.each(lambda rank: rank.handover.remember_anew())
        self.each(lambda rank: [rank.broadcast("epoch start", value) for value in values])

    def arrive(self, **options):
        return Rank(self.run.seat_another(), **options)

    def ask_to_join(self, new):
        """Returns the future of the new rank's `join`."""
        joined = self.run.start(new.join)
        self.run.let_run(new.cohort, joined)
        return joined

    def train_while(self, new, joined):
        self.each(Rank.train_a_segment)
        self.run.let_run(new.cohort, joined)

    def take_in(self, new):
        joined = self.ask_to_join(new)
        for _ in range(2):
            self.train_while(new, joined)
        self.ranks.append(new)
        return joined.result(SECONDS)

    def lose_rank_0(self):
        self.run.kill(self.ranks.pop(0).cohort)


@pytest.fixture
def fit():
    fit = Fit()
    with closing(fit.run):
        yield fit


def test_the_others_train_on_while_the_early_state_travels(fit):
    new = fit.arrive()
    joined = fit.ask_to_join(new)
    fit.train_while(new, joined)
    assert not joined.done()
    assert [rank.cohort.size for rank in fit.ranks] == [2, 2]
    assert [rank.agreed_among for rank in fit.ranks] == [[], []]


def test_a_joining_rank_gets_the_state_the_place_and_the_model(fit):
    new = fit.arrive()
    progress, extent = fit.take_in(new)
    assert (progress.tick, extent) == (2, EXTENT)
    assert new.given.early == "early from member 0 at tick 1"
    assert new.given.rest == ["rest at tick 2"]
    assert new.given.weight == 21
    assert [(rank.cohort.rank, rank.weight) for rank in fit.ranks] == [(0, 21), (1, 21), (2, 21)]


def test_all_ranks_agree_on_their_data_once_and_then_train_together(fit):
    fit.take_in(fit.arrive())
    fit.each(Rank.train_a_segment)
    assert [rank.agreed_among for rank in fit.ranks] == [[[0, 1, 2]]] * 3
    assert [rank.weight for rank in fit.ranks] == [31] * 3
    assert fit.each(lambda rank: rank.broadcast("setup", rank.cohort.member)) == [0] * 3


def test_what_a_joining_ranks_hooks_do_to_its_model_is_undone_without_a_transfer(fit):
    new = fit.arrive()
    new.hooks = lambda: new.module.weight.data.zero_()
    fit.take_in(new)
    assert [rank.weight for rank in fit.ranks] == [21] * 3
    assert new.model.seeds == 1


def test_a_joining_rank_gets_the_outer_optimizers_state(fit):
    starts = fit.ranks[0].model.starts
    with starts.during_segment():
        starts.outer.step([torch.full((4,), -2.0)])
    new = fit.arrive()
    fit.take_in(new)
    state = new.model.outer_state()["outer_optimizer"]["state_dict"]["state"]
    assert state[0]["momentum_buffer"].tolist() == [3] * 4


def test_a_rank_that_does_not_match_is_refused_and_the_others_go_on(fit):
    joined = fit.ask_to_join(fit.arrive(width=5))
    with pytest.raises(Halt, match="the width: 4 for the cohort, 5 for a joining rank"):
        joined.result(SECONDS)
    fit.each(Rank.train_a_segment)
    assert [rank.cohort.size for rank in fit.ranks] == [2, 2]


def test_the_next_rank_sends_the_early_state_if_its_sender_is_lost(fit):
    new = fit.arrive()
    joined = fit.ask_to_join(new)
    fit.run.upload_error = SENDER_LOST
    fit.train_while(new, joined)
    fit.lose_rank_0()
    for _ in range(2):
        fit.train_while(new, joined)
    joined.result(SECONDS)
    assert new.given.early == "early from member 1 at tick 2"
    assert (new.cohort.view.members, new.weight) == ((1, 2), 31)


def test_a_transfer_that_fails_for_another_reason_ends_the_join(fit):
    new = fit.arrive()
    joined = fit.ask_to_join(new)
    fit.run.upload_error = "No space left on device"
    fit.train_while(new, joined)
    with pytest.raises(TransferFailed, match="No space left on device"):
        joined.result(0)


def test_a_joining_rank_hears_the_start_ups_broadcasts_again_when_its_hooks_run_again(fit):
    new = fit.arrive()
    heard = [new.broadcast("setup", "its own name")]
    new.hooks = lambda: heard.append(new.broadcast("setup", "its own name"))
    fit.take_in(new)
    assert heard == ["name 0", "name 0"]


def listen_at_epoch_start(new):
    """Returns the list that gets the two values which the new rank's hooks hear."""
    heard = []
    new.hooks = lambda: heard.extend(new.broadcast("epoch start", "its own") for _ in range(2))
    return heard


def test_a_joining_rank_hears_the_broadcasts_of_the_current_epoch_in_order(fit):
    fit.begin_epoch("old", "older")
    fit.begin_epoch("first", "second")
    new = fit.arrive()
    heard = listen_at_epoch_start(new)
    fit.take_in(new)
    assert heard == ["first", "second"]


def test_a_rank_that_has_joined_passes_the_broadcasts_on_to_the_next(fit):
    fit.begin_epoch("first", "second")
    fit.take_in(fit.arrive())
    fit.lose_rank_0()
    fit.lose_rank_0()
    last = fit.arrive()
    heard = listen_at_epoch_start(last)
    fit.take_in(last)
    assert heard == ["first", "second"]
    assert last.given.early == "early from member 2 at tick 3"
