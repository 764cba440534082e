"""The start ahead of the average, in both reducers."""

import pytest
import torch
from torch import nn

from tests.rank.test_reducers import EACH_WAY
from tests.rank.threads import Ranks
from tests.support.counting import fingerprint


def models(dtype=torch.float32):
    """The ends of `weight` are far out, so that its range binds nothing in between."""
    made = [nn.BatchNorm1d(3, dtype=dtype) for _ in range(2)]
    for module in made:
        module.weight.data = torch.tensor([-64, 0, 64], dtype=dtype)
    return made


@torch.no_grad()
def step(ranks, *distances):
    for module, distance in zip(ranks.modules, distances, strict=True):
        module.weight[1] += distance
        module.running_mean += distance


def load(ranks, *, ahead):
    for reducer in ranks.reducers:
        reducer.load(ahead=ahead)
    assert len(set(map(fingerprint, ranks.modules))) == 1
    return ranks.modules[0].weight[1].item(), ranks.modules[0].running_mean[0].item()


@EACH_WAY
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_start_leads_and_the_average_stays_the_mean(way, dtype):
    ranks = Ranks(way, models(dtype))
    step(ranks, 1, 3)
    ranks.extrapolate([1, 1], stretch=0.5, momentum=0.25)
    assert (load(ranks, ahead=False), load(ranks, ahead=True)) == ((2, 2), (3.5, 2))
    step(ranks, 2, 2)
    ranks.extrapolate([1, 1], stretch=0.5, momentum=0.5)
    assert [each.dd for each in ranks.products[0].values()] == [4, 4] and ranks.products[1].mm == 4
    assert (load(ranks, ahead=False), load(ranks, ahead=True)) == ((5.5, 4), (5.5 + 0.5 * 2 + 0.5 * 3.5, 4))


@EACH_WAY
def test_the_start_outlasts_only_a_seed_that_keeps_it(way):
    ranks = Ranks(way, models())
    step(ranks, 2, 2)
    ranks.extrapolate([1, 1], stretch=0, momentum=0.5)
    for keeps_start, start in ((True, 3), (False, 2)):
        load(ranks, ahead=False)
        ranks.seed(keeps_start=keeps_start)
        assert load(ranks, ahead=True)[0] == start
    step(ranks, 2, 2)
    ranks.extrapolate([1, 1], stretch=1, momentum=0)
    assert load(ranks, ahead=True)[0] == 6


@EACH_WAY
@pytest.mark.parametrize("bounds", [(0, None), (-0.01, 0.01)])
def test_clamped_weights_stay_within_their_bounds_to_the_last_bit(way, bounds):
    generator = torch.Generator().manual_seed(0)
    ranks = Ranks(way, [nn.Linear(30, 30) for _ in range(3)])
    for _ in range(5):
        drift = 0.02 * torch.randn(30, 30, generator=generator)
        for module in ranks.modules:
            module.weight.data.add_(drift + 0.01 * torch.randn(30, 30, generator=generator)).clamp_(*bounds)
        ranks.extrapolate([7, 3, 1], stretch=0.6, momentum=0.6)
        for ahead in (False, True):
            for reducer, module in zip(ranks.reducers, ranks.modules, strict=True):
                reducer.load(ahead=ahead)
                assert module.weight.equal(module.weight.clamp(*bounds)) and module.weight.min() == bounds[0]


@EACH_WAY
def test_a_lead_that_no_rank_has_taken_up_lapses(way):
    ranks = Ranks(way, models())
    step(ranks, 1, 1)
    for _ in range(3):
        ranks.extrapolate([1, 1], stretch=2, momentum=0)
        load(ranks, ahead=False)
    assert load(ranks, ahead=True)[0] == 1


@EACH_WAY
def test_what_no_rank_changes_keeps_its_bits(way):
    modules = models()
    modules[0].bias.data = torch.tensor([-torch.inf, 0.1, torch.inf])
    modules[0].weight.data[0] = -0.1
    ranks = Ranks(way, modules)
    before = fingerprint(modules[0])
    for _ in range(2):
        ranks.extrapolate([2, 1], stretch=0.3, momentum=0.7)
        load(ranks, ahead=True)
    assert fingerprint(modules[1]) == before


@EACH_WAY
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_all_ranks_prune_is_zero_to_the_last_bit_and_stays_so(way, dtype):
    torch.manual_seed(0)
    ranks, pruned = flattening(way, [nn.Linear(30, 40, dtype=dtype) for _ in range(3)]), torch.rand(40, 30) < 0.5
    for window in range(4):
        for module in ranks.modules:
            module.weight.data += 0.01 * torch.randn(40, 30)
            module.weight.data[pruned] *= window < 2
        ranks.extrapolate([7, 3, 1], stretch=0.6, momentum=0.6, flatten=0.5)
        for ahead in (False, True):
            for reducer, module in zip(ranks.reducers, ranks.modules, strict=True):
                reducer.load(ahead=ahead)
                assert window < 2 or not module.weight[pruned].any()


def flattening(way, modules):
    ranks = Ranks(way, modules)
    for reducer in ranks.reducers:
        reducer.matrices = frozenset({"weight"})
    return ranks


@EACH_WAY
def test_a_flattened_step_gives_weak_directions_more_and_leaves_still_values_alone(way):
    modules = [nn.Linear(4, 4) for _ in range(2)]
    modules[0].weight.data = torch.tensor([[1.0, 9, 1, 1], [-9, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]])
    ranks = flattening(way, modules)
    before, step = modules[0].weight.data.clone(), torch.diag(torch.tensor([1, 0.1, 0.1, 0.1]))
    for module in modules:
        module.weight.data += step
        module.bias.data += step.diag()
    ranks.extrapolate([1, 1], stretch=0, momentum=0, flatten=0.5)
    for reducer in ranks.reducers:
        reducer.load()
    average = [each.data.clone() for each in modules[0].parameters()]
    for reducer, module in zip(ranks.reducers, modules, strict=True):
        reducer.move(module.parameters(), 1.0)
    move = modules[0].weight.data - before
    torch.testing.assert_close(move.diag(), (step.diag() + step.norm() / 2) / 2, atol=0.1, rtol=0)
    assert move.equal(move.diag().diag()) and modules[0].bias.equal(average[1])
    assert fingerprint(modules[0]) == fingerprint(modules[1])
    assert ranks.reducers[0].start.fingerprint == ranks.reducers[1].start.fingerprint != 0


def run_ahead(way):
    """The average of the middle weights is 2, and their start 3. The first rank has since pruned its first bias."""
    ranks = Ranks(way, models())
    step(ranks, 1, 3)
    first, second = ranks.modules
    first.bias.data[:2], second.bias.data[:2] = 0.5, 1
    lead = ranks.extrapolate([1, 1], stretch=0, momentum=0.5)
    step(ranks, 10, 20)
    first.bias.data[:2] = torch.tensor([0, 1])
    return ranks, lead


@pytest.mark.parametrize("way", ["one host", "hosts"])
def test_a_rank_that_ran_ahead_takes_the_average_in_within_bounds(way):
    ranks, lead = run_ahead(way)
    for reducer in ranks.reducers:
        reducer.merge(None, lead)
    assert [(module.weight[1].item(), module.bias[1].item()) for module in ranks.modules] == [(12, 1), (22, 0.75)]


def test_a_merge_that_is_put_off_waits_for_the_step_and_is_a_blend_without_one():
    ranks, lead = run_ahead("one host")
    first, second = ranks.modules
    for reducer in ranks.reducers:
        reducer.merge(None, lead, puts_off=True)
    assert (first.weight[1], second.weight[1]) == (11, 23)
    ranks.reducers[0].finish_merge(first.parameters())
    ranks.reducers[0].move(first.parameters(), 1.0)
    assert (first.weight[1], first.bias[0]) == (13, 0) and not ranks.reducers[0].owes_merge
    ranks.reducers[1].snapshot()
    assert second.weight[1] == (23 + 2) / 2
