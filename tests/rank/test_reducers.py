"""Both reducers give the same average, on one host and on several."""

import pytest
import torch
from torch import nn

from tests.rank.threads import Ranks
from tests.support.counting import fingerprint

EACH_WAY = pytest.mark.parametrize("way", ["one host", "hosts", "group"])
TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int64)


def models(count=3, width=4, dtype=torch.float32):
    made = [nn.BatchNorm1d(width, dtype=dtype) for _ in range(count)]
    for module in made:
        module.register_buffer("queue", torch.zeros(width))
    return made


@torch.no_grad()
def move(module, by):
    for tensor in (module.weight, module.running_mean, module.queue):
        tensor += by


def shown(module):
    return pytest.approx([tensor[0].item() for tensor in (module.weight, module.running_mean, module.queue)])


@EACH_WAY
def test_a_seed_gives_every_rank_the_sources_model(way):
    ranks = Ranks(way, models())
    move(ranks.modules[1], 2)
    assert [bool(reducer.changed_kinds()) for reducer in ranks.reducers] == [False, True, False]
    ranks.seed(source=1)
    assert all(shown(module) == [3, 2, 2] for module in ranks.modules)
    assert not any(reducer.changed_kinds() for reducer in ranks.reducers)


@EACH_WAY
def test_parameters_go_by_mass_statistics_by_rank_and_buffers_whole(way):
    ranks = Ranks(way, models())
    for module, by in zip(ranks.modules, (torch.nan, 4, 8), strict=True):
        move(module, by)
    ranks.average([0, 1, 3])
    assert shown(ranks.modules[0]) == [8, 6, 4] and len(set(map(fingerprint, ranks.modules))) == 1


@EACH_WAY
@pytest.mark.parametrize("wire_dtype", ["float32", "bfloat16"])
def test_buffers_keep_every_bit(way, wire_dtype):
    modules, generator = [nn.Module() for _ in range(3)], torch.Generator().manual_seed(0)

    def scramble():
        for module in modules:
            for index, dtype in enumerate(TYPES):
                noise = torch.randint(256, (2**16,), dtype=torch.uint8, generator=generator).view(dtype)
                if dtype.is_floating_point:
                    noise[:4] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0]).roll(len(donors)).to(dtype)
                module.register_buffer(f"noise{index}", noise)

    donors = []
    scramble()
    ranks = Ranks(way, modules, "nesterov")
    for donor, steps in ((0, [1, 5, 2]), (2, [0, 0, 1]), (1, [0, 1, 9])):
        donors.append(donor)
        scramble()
        expected = fingerprint(modules[donor])
        ranks.average(steps, wire_dtype=wire_dtype)
        assert set(map(fingerprint, modules)) == {expected}


@EACH_WAY
def test_only_what_is_averaged_must_be_finite(way):
    modules = models()
    modules[0].bias.data[0] = -torch.inf
    ranks = Ranks(way, modules)
    modules[0].queue[0] = torch.nan
    assert ranks.spoiled() == []
    modules[2].running_var[0] = torch.inf
    assert ranks.spoiled() == [2]


@EACH_WAY
def test_steps_below_half_precision_add_up(way):
    ranks, seen = Ranks(way, models(2, dtype=torch.bfloat16)), []
    for _ in range(3):
        ranks.modules[0].weight.data += 2**-7
        ranks.average([1, 4])
        seen.append(ranks.modules[1].weight[0].item())
    assert seen == [1, 1, 1 + 2**-7]


@EACH_WAY
def test_restore_stretches_only_the_trained_parameters(way):
    ranks = Ranks(way, models(2), "restore")
    for index, module in enumerate(ranks.modules):
        move(module, torch.eye(4)[index])
    ranks.average([1, 1])
    assert shown(ranks.modules[1]) == [1 + 0.5**0.5, 0.5, 1]


@EACH_WAY
def test_momentum_goes_on_from_a_seed(way):
    first, second = Ranks(way, models(2), "slowmo"), Ranks(way, models(2), "slowmo")
    move(first.modules[0], 1)
    first.average([1, 1])
    second.modules[0].load_state_dict(first.modules[0].state_dict())
    second.seed(momentum=first.reducers[1].momentum())
    before = fingerprint(first.modules[0])
    for ranks in (first, second):
        ranks.average([1, 1])
    assert fingerprint(first.modules[1]) == fingerprint(second.modules[1]) != before


@EACH_WAY
def test_a_buffer_that_has_grown_waits_for_the_next_seed(way):
    ranks = Ranks(way, models(2))
    ranks.modules[0].queue = torch.ones(5)
    ranks.average([1, 1])
    assert [module.queue.tolist() for module in ranks.modules] == [[1] * 5, [0] * 4]
    assert [reducer.tensors.outgrown for reducer in ranks.reducers] == [True, False]
    ranks.seed()
    assert ranks.modules[1].queue.tolist() == [1] * 5


@pytest.mark.parametrize("way", ["one host", "hosts"])
@pytest.mark.parametrize(("alpha", "weights"), [(None, [14, 24]), (0.5, [8.5, 14.5])])
def test_a_rank_that_ran_ahead_keeps_its_steps_and_takes_the_first_ranks_buffers(way, alpha, weights):
    ranks = Ranks(way, models(2))
    first, second = ranks.modules
    move(first, 2)
    move(second, 4)
    ranks.snapshot()
    move(first, 10)
    move(second, 20)
    ranks.reduce([1, 1])
    for reducer in ranks.reducers:
        reducer.merge(alpha)
    assert (shown(first), shown(second)) == ([weights[0], 12, 12], [weights[1], 24, 2])


def test_large_parameters_live_in_the_slot_until_the_reducer_closes():
    modules = models(2, width=2**14)
    alias = modules[0].bias.detach()
    reducer = Ranks("one host", modules, in_place=True).reducers[0]
    weight, bias = (view.data_ptr() for view in reducer.views[:2])
    assert modules[0].weight.data_ptr() == weight and modules[0].bias.data_ptr() == alias.data_ptr() != bias
    reducer.close()
    assert modules[0].weight.data_ptr() != weight and modules[0].weight.eq(1).all()


def test_a_collective_that_broke_is_repeated_from_the_model():
    ranks = Ranks("group", models(2))
    for module, group, by in zip(ranks.modules, ranks.groups, (2, 4), strict=True):
        move(module, by)
        group.failures = 1
    ranks.average([1, 1])
    assert [each.text for each in ranks.broken] == ["the connection was reset"] * 2
    assert shown(ranks.modules[1]) == [4, 3, 2]
