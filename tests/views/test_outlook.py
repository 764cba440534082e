"""The throughput and the time left that a running fit shows, against what then comes true."""

from contextlib import closing

import pytest

from lightning_flodl.core.cohort.commands import Note
from lightning_flodl.core.cohort.progress import Steps
from lightning_flodl.core.protocol.messages import Doing, ValidationCost, WillValidate
from lightning_flodl.views import text
from lightning_flodl.views.figures import figures
from tests.views.recording import Teller

EPOCHS, EPOCH_STEPS = 12, 2000
FAST, BOTH = {0: 0.01}, {0: 0.01, 1: 0.02}


class Fit:
    """Tells a fit of known length, and keeps the figures that `status` would have shown along the way.

    A validation follows each epoch. It takes as long as `validation` steps of the cohort.
    """

    def __init__(self, teller, ranks, *, steps=0, validation=600, window=5.0, is_stream=False):
        self.teller, self.steps, self.shown = teller, steps, []
        self._validation, self._window, self._is_stream = validation, window, is_stream
        teller.change_ranks(ranks)
        teller.open()
        self._warm_up()

    @property
    def rate(self):
        return sum(1 / cost for cost in self.teller.costs)

    def change_ranks(self, ranks, *, after):
        self.teller.now += after
        self.teller.change_ranks(ranks)
        self._warm_up()

    def run(self, epochs=EPOCHS):
        teller = self.teller
        while self.steps < epochs * EPOCH_STEPS:
            total = min(self._window * self.rate, EPOCH_STEPS - self.steps % EPOCH_STEPS)
            steps = [int(total / cost / self.rate) for cost in teller.costs]
            steps[0] += int(total) - sum(steps)
            half = {member: Steps(count // 2, count) for member, count in zip(teller.view.members, steps, strict=True)}
            self._look(total / self.rate / 2, half)
            self._take(steps)
            if self.steps % EPOCH_STEPS == 0:
                self._validate()

    def assert_right(self, since):
        self.run()
        checked = [(now, shown) for now, shown in self.shown if now > since + 60]
        assert len(checked) > 5
        for now, shown in checked:
            assert shown["steps_per_second"] == pytest.approx(self.rate, rel=0.02)
            # A stream shows that an epoch is over only with the next one's first window.
            slack = 0.1 + (self._window * 1.5 if self._is_stream else 0.0)
            assert shown["seconds_left"] == pytest.approx(self.teller.now - now, rel=0.1, abs=slack)

    def _warm_up(self):
        self.teller.now += 8.0
        self._take([2] * len(self.teller.costs), seconds=8.0)

    def _take(self, steps, **facts):
        epoch = self.steps // EPOCH_STEPS
        self.steps += sum(steps)
        done = epoch / EPOCHS if self._is_stream else self.steps / EPOCH_STEPS / EPOCHS
        ends = "" if self.steps % EPOCH_STEPS else "epoch"
        self.teller.window(steps=tuple(steps), epoch=epoch, done=done, ends=ends, **facts)
        self._look()

    def _validation_seconds(self):
        return self._validation / self.rate

    def _validate(self):
        seconds = self._validation_seconds()
        self.teller.records.told(Doing("validation"), 0, 0, "")
        self._look(seconds / 2)
        self.teller.now += seconds
        self.teller.records.told(Doing(""), 0, 0, "")

    def _look(self, later=0.0, steps=None):
        teller = self.teller
        teller.now += later
        self.shown.append((teller.now, figures(teller.call, teller.live(steps))))
        teller.now -= later


@pytest.fixture
def teller(tmp_path):
    with closing((teller := Teller(tmp_path)).records):
        yield teller


@pytest.mark.parametrize("window", [0.1, 5.0, 30.0])
@pytest.mark.parametrize("validation", [0, 600, 2000])
def test_a_fit_from_its_start(teller, validation, window):
    Fit(teller, BOTH, validation=validation, window=window).assert_right(since=0.0)


@pytest.mark.parametrize(("before", "after"), [(FAST, BOTH), (BOTH, FAST)], ids=["join", "loss"])
@pytest.mark.parametrize("epochs", [0.1, 2.5, 2.99])
def test_after_a_change_of_ranks(teller, before, after, epochs):
    fit = Fit(teller, before)
    fit.run(epochs)
    fit.change_ranks(after, after=30.0)
    fit.assert_right(since=teller.now - 8.0)


@pytest.mark.parametrize("steps", [4000, 5000, 5900])
def test_after_a_resume_anywhere_in_an_epoch(teller, steps):
    Fit(teller, FAST, steps=steps).assert_right(since=0.0)


@pytest.mark.parametrize("steps", [0, 4000, 5900])
def test_a_stream_goes_by_its_epochs(teller, steps):
    fit = Fit(teller, FAST, steps=steps, validation=0, window=0.2, is_stream=True)
    fit.assert_right(since=0.0)
    for now, shown in fit.shown:
        assert shown["seconds_left"] in (None, pytest.approx(teller.now - now, rel=0.1, abs=0.4))


def test_the_pace_of_other_ranks_is_not_shown_as_that_of_these(teller):
    fit = Fit(teller, BOTH)
    fit.run(1.5)
    teller.records.note(Note("death", "rank 1 is lost", 1, member=1))
    unmeasured = [figures(teller.call, teller.live())]
    fit.change_ranks(FAST, after=30.0)
    unmeasured.append(figures(teller.call, teller.live()))
    assert {(shown["steps_per_second"], shown["seconds_left"]) for shown in unmeasured} == {(None, None)}


def test_a_stall_does_not_bring_the_end_nearer(teller):
    Fit(teller, FAST).run(2.5)
    before = figures(teller.call, teller.live())["seconds_left"]
    teller.now += 1000
    assert figures(teller.call, teller.live())["seconds_left"] == before > 0


def test_a_pause_that_does_not_come_again_is_soon_forgotten(teller):
    fit = Fit(teller, FAST, validation=0)
    teller.pause("checkpoint", 3.0)
    fit.assert_right(since=0.0)


def test_max_time_ends_a_fit_sooner(teller):
    teller.open()
    for window in range(1, 11):
        teller.window(done=window / 100, deadline=30.0)
    assert figures(teller.call, teller.live())["seconds_left"] == 20
    teller.now += 25
    assert figures(teller.call, teller.live())["seconds_left"] == 0


class SlowFit(Fit):
    """A fit whose epochs take minutes. A validation batch takes half a step, and the first validation is not shared."""

    def __init__(self, teller, ranks, *, is_shared):
        self._is_shared, self._validations = is_shared, 0
        super().__init__(teller, {member: 10 * cost for member, cost in ranks.items()}, validation=1500)
        teller.records.told(WillValidate(EPOCH_STEPS), 0, 0, "")
        for member, cost in zip(teller.view.members, teller.costs, strict=True):
            told = ValidationCost(seconds=cost / 2, timed=1, batches=2 * self._validation, is_shared=is_shared)
            teller.records.told(told, member, member, "")

    def _validation_seconds(self):
        self._validations += 1
        if self._is_shared and self._validations > 1:
            return super()._validation_seconds()
        return self._validation / len(self.teller.costs) * max(self.teller.costs)


@pytest.mark.parametrize("is_shared", [True, False])
def test_validations_count_long_before_the_first(teller, is_shared):
    SlowFit(teller, {0: 0.01, 1: 0.04}, is_shared=is_shared).assert_right(since=0.0)


@pytest.mark.parametrize("epochs", [0.3, 1.3])
@pytest.mark.parametrize("after", [{0: 0.1}, {0: 0.1, 1: 0.2, 2: 0.1}], ids=["loss", "join"])
def test_early_validations_count_after_a_change_of_ranks(teller, after, epochs):
    fit = SlowFit(teller, BOTH, is_shared=True)
    fit.run(epochs)
    fit.change_ranks(after, after=30.0)
    fit.assert_right(since=teller.now - 8.0)


@pytest.mark.parametrize("sanity_batch", [None, 20.0], ids=["no sanity check", "a batch that compiled"])
def test_the_time_left_says_so_while_it_lacks_the_validations(teller, sanity_batch):
    teller.open()
    teller.records.told(WillValidate(1000), 0, 0, "")
    if sanity_batch:
        teller.records.told(ValidationCost(seconds=sanity_batch, timed=1, batches=100, is_shared=True), 0, 0, "")
    for window in range(1, 5):
        teller.window(done=window / 100)
    assert "left plus validations" in dict(text.facts(figures(teller.call, teller.live())))["time"]
    for activity in ("validation", ""):
        teller.records.told(Doing(activity), 0, 0, "")
        teller.now += 1.0
    assert dict(text.facts(figures(teller.call, teller.live())))["time"].endswith("left (4% done)")
