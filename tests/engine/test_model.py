"""How `CohortModel` makes the ranks' models alike, on three ranks that are threads."""

from contextlib import ExitStack, closing

import pytest
import torch
from torch import nn

from lightning_flodl.core.options import Averaging, Settings
from lightning_flodl.engine.model.model import CohortModel
from lightning_flodl.engine.model.trained import Trained
from tests.rank.threads import CPU, Run


class Net(nn.Module):
    """The trained `weight` and the buffer `count` hold the rank's number plus 1. The frozen `table` holds `frozen`."""

    def __init__(self, rank, frozen, table_shape):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), rank + 1.0))
        self.table = nn.Parameter(torch.full(table_shape, frozen), requires_grad=False)
        self.register_buffer("count", torch.tensor(rank + 1))


class Fit:
    """A fit on three ranks, which have not yet compared their models."""

    def __init__(self, rule="mean", frozen=(7.0, 7.0, 7.0), loaded=(), table_shape=(7, 11)):
        settings, outer = Settings(averaging=Averaging(outer=rule)).split_outer()
        self.run = Run(3, settings)
        self.modules = [Net(rank, value, table_shape) for rank, value in enumerate(frozen)]
        self.models = []
        for module, cohort in zip(self.modules, self.run.cohorts, strict=True):
            optimizer = torch.optim.SGD(module.parameters(), 0.1)
            model = CohortModel(Trained(module, CPU, [optimizer].copy), cohort, settings, outer, "")
            model.find_frozen(loaded)
            self.models.append(model)

    def unify(self):
        self.run.each(CohortModel.unify_trained, self.models)
        return self

    def values(self, name):
        """The one value that this tensor holds, for each rank."""
        return [getattr(module, name).unique().item() for module in self.modules]

    def averaged(self):
        """The names of the tensors that have a place in the average, which must be the same on all ranks."""
        (layout,) = {model.reducer.layout for model in self.models}
        return {spec.name for spec in layout.tensors}

    def seeds(self):
        return [model.seeds for model in self.models]


@pytest.fixture
def open_fit():
    with ExitStack() as stack:

        def open_fit(**options):
            fit = Fit(**options)
            stack.enter_context(closing(fit.run))
            return fit

        yield open_fit


@pytest.fixture
def fit(open_fit):
    return open_fit().unify()


def test_all_ranks_begin_with_the_model_of_rank_0(fit):
    assert fit.values("weight") == [1, 1, 1]
    assert fit.values("count") == [1, 1, 1]


def test_models_that_are_alike_are_not_sent_again(fit):
    assert fit.unify().seeds() == [1, 1, 1]


@pytest.mark.parametrize("name", ["weight", "count"])
@pytest.mark.parametrize(("rank", "expected"), [(0, 5), (2, 1)])
def test_a_hooks_change_counts_only_on_rank_0(fit, name, rank, expected):
    getattr(fit.modules[rank], name).data.fill_(5)
    assert fit.unify().values(name) == [expected] * 3


def test_the_next_rank_gives_its_model_if_rank_0_is_lost(open_fit):
    fit = open_fit()
    fit.run.kill(fit.run.cohorts[0])
    fit.run.each(CohortModel.unify_trained, fit.models[1:])
    assert fit.values("weight")[1:] == [2, 2]


def test_a_tensor_that_appears_on_one_rank_reaches_all(fit):
    fit.modules[1].register_buffer("scale", torch.full((3,), 9.0))
    assert fit.unify().values("scale") == [9, 9, 9]
    assert "scale" in fit.averaged()


def test_a_cache_that_a_rank_rebuilds_stays_with_it(open_fit):
    fit = open_fit()
    for module in fit.modules:
        module.register_buffer("cache", torch.zeros(2), persistent=False)
    fit.unify()
    fit.modules[1].cache = torch.ones(6)
    fit.unify()
    assert [module.cache.tolist() for module in fit.modules] == [[0] * 2, [1] * 6, [0] * 2]
    assert [len(model.shared_tensors()) for model in fit.models] == [3, 3, 3]


def test_a_frozen_tensor_that_is_alike_is_left_out_of_the_average(fit):
    assert fit.averaged() == {"weight", "count"}
    assert not any(model.is_outgrown_after(3) for model in fit.models)


def test_a_frozen_tensor_that_differs_is_sent(open_fit):
    fit = open_fit(frozen=(7.0, 7.0, 8.0)).unify()
    assert fit.values("table") == [7, 7, 7]
    assert "table" in fit.averaged()


def test_a_tensor_from_a_checkpoint_does_not_count_as_frozen(open_fit):
    assert "table" in open_fit(loaded={"table"}).unify().averaged()


def test_a_shape_that_an_earlier_fit_has_trained_does_not_count_as_frozen(open_fit):
    earlier = open_fit(table_shape=(13, 17))
    earlier.modules[0].table.requires_grad_()
    earlier.unify().models[0].close()
    assert "table" in open_fit(table_shape=(13, 17)).unify().averaged()


def test_a_frozen_tensor_that_a_hook_changes_is_sent(fit):
    fit.modules[0].table.data.fill_(8)
    assert fit.unify().values("table") == [8, 8, 8]


def thaw(fit, values, steps):
    """Each rank trains the table to its value, in its number of steps."""
    for model, value, count in zip(fit.models, values, steps, strict=True):
        model.module.table.requires_grad_().data.fill_(value)
        model.snapshot(count)
        assert model.outgrown


def test_a_tensor_that_thaws_in_a_window_is_averaged_by_the_ranks_steps(fit):
    thaw(fit, values=(8, 16, 32), steps=(1, 1, 2))
    assert fit.unify().values("table") == [22, 22, 22]
    assert "table" in fit.averaged()
    assert not any(model.outgrown for model in fit.models)


def test_a_thawed_tensor_with_a_nan_is_left_out_of_that_average(fit):
    thaw(fit, values=(torch.nan, 16, 32), steps=(5, 3, 1))
    assert fit.unify().values("table") == [20, 20, 20]


def test_a_segments_end_finds_any_change_of_a_frozen_tensor(fit):
    fit.modules[1].table.data[0, 0] = 0
    assert [model.is_outgrown_after(2) for model in fit.models] == [False, True, False]
    fit.unify()
    assert [module.table[0, 0].item() for module in fit.modules] == [0, 0, 0]


def test_the_plain_mean_has_no_outer_state(fit):
    assert fit.models[0].outer_state() == {}


def momenta(fit):
    """The outer momentum of `weight`, for each rank."""
    return [model.outer_state()["momentum"].view(torch.float32)[:4].tolist() for model in fit.models]


def test_a_loaded_momentum_reaches_all_ranks_and_outlasts_a_hooks_change(open_fit):
    fit = open_fit(rule="nesterov").unify()
    stored = fit.models[0].outer_state()
    stored["momentum"].view(torch.float32)[:4] = torch.arange(4.0)
    fit.models[0].load_outer_state(stored)
    assert momenta(fit) == [[0, 1, 2, 3], [0] * 4, [0] * 4]
    assert momenta(fit.unify()) == [[0, 1, 2, 3]] * 3
    assert fit.unify().seeds() == [2, 2, 2]
    fit.modules[0].weight.data.fill_(5)
    assert momenta(fit.unify()) == [[0, 1, 2, 3]] * 3


def test_an_outer_optimizer_goes_on_from_its_stored_state(open_fit):
    def with_momentum(parameters):
        return torch.optim.SGD(parameters, 1.0, momentum=0.5)

    def step_down_by(distance, model):
        with model.starts.during_segment():
            model.starts.outer.step([model.module.weight.data - distance])
        return model.outer_state()

    stored = step_down_by(4, open_fit(rule=with_momentum).unify().models[0])
    resumed = open_fit(rule=with_momentum).unify().models[0]
    resumed.load_outer_state(stored)
    state = step_down_by(1, resumed)["outer_optimizer"]["state_dict"]["state"]
    assert state[0]["momentum_buffer"].tolist() == [0.5 * 4 + 1] * 4
