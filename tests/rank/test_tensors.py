"""A module's tensors, their kinds and their places in the flat buffer."""

import pytest
import torch
from torch import nn

from lightning_flodl.core.averaging.layout import CARRIED, EXACT, STATISTIC, TRAINED, lay_out
from lightning_flodl.rank.tensors import Tensors, describe, views_of
from lightning_flodl.wire import recovery
from rig.processes import ROOT

CPU = torch.device("cpu")


def holding(name="Holder", base=nn.Module, **buffers):
    module = type(name, (base,), {})()
    for key, buffer in buffers.items():
        module.register_buffer(key, buffer)
    return module


def kinds(module, stepped=None):
    return {spec.name: spec.kind for spec in describe(module, stepped)}


def bound(module, like=None):
    layout = lay_out(describe(module if like is None else like, None), momentum=False)
    tensors = Tensors(module, layout, CPU)
    tensors.hold_types()
    return tensors, views_of(torch.zeros(layout.nbytes, dtype=torch.uint8), layout)


def test_only_what_an_optimizer_steps_is_trained():
    module = nn.ParameterDict({name: nn.Parameter(torch.ones(1)) for name in ("stepped", "teacher", "frozen")})
    module["frozen"].requires_grad_(False)
    module["codes"] = nn.Parameter(torch.ones(1, dtype=torch.int8), requires_grad=False)
    stepped = {id(module["stepped"]), id(module["frozen"])}
    assert kinds(module, stepped) == {"stepped": TRAINED, "teacher": CARRIED, "frozen": CARRIED, "codes": EXACT}
    assert kinds(module)["teacher"] == TRAINED


@pytest.mark.parametrize(
    ("name", "statistics", "others"),
    [
        ("Whitening", "running_mean running_var", "queue running_max"),
        ("Scaler", "moving_mean moving_variance", "count"),
        ("BatchRenorm", "running_mean running_std", "rmax"),
        ("MyNorm", "mean var", "keys_of_mean"),
        ("InPlaceABN", "stored_mean stored_var", ""),
        ("KMeans", "", "running_mean means"),
        ("SubNet", "", "mean std"),
        ("Quantizer", "", "ema_mean embed_avg cluster_size"),
    ],
)
def test_statistics_are_known_without_torchs_classes(name, statistics, others):
    expected = dict.fromkeys(statistics.split(), STATISTIC) | dict.fromkeys(others.split(), EXACT)
    base = type(name, (nn.Module,), {})
    assert kinds(holding("Subclass", base, **{key: torch.ones(2) for key in expected})) == expected


@pytest.mark.parametrize("norm", [nn.BatchNorm2d(2).half(), nn.InstanceNorm1d(2, track_running_stats=True)])
def test_torchs_statistics_are_averaged_unless_they_are_not_finite(norm):
    assert list(kinds(norm).values())[-3:] == [STATISTIC, STATISTIC, EXACT]
    norm.running_var[0] = torch.nan
    assert list(kinds(norm).values())[-3:] == [STATISTIC, EXACT, EXACT]


def test_tied_lazy_and_ignored_tensors_get_no_place():
    module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.LazyLinear(2))
    module[1].weight = module[0].weight
    module._ddp_params_and_buffers_to_ignore = ["1.bias"]
    assert list(kinds(module)) == ["0.weight", "0.bias"]


def test_a_sparse_parameter_is_refused_by_name():
    with pytest.raises(TypeError, match="parameter table is sparse"):
        describe(nn.ParameterDict({"table": nn.Parameter(torch.eye(2).to_sparse())}), None)


def test_odd_tensors_come_back_as_they_were():
    def make(seed):
        values = torch.randn(2, 3, generator=torch.Generator().manual_seed(seed))
        odd = {"turned": values.clone().t(), "expanded": values[0].clone().expand(4, 3), "complex": values * 1j}
        return holding(**odd, mask=values > 0, halves=values.half(), scalar=values.double().sum(), empty=values[:0])

    source, target = make(0), make(1)
    tensors, views = bound(source)
    tensors.copy(views, out=True)
    bound(target)[0].copy(views, out=False)
    assert all(ours.equal(theirs) for ours, theirs in zip(target.buffers(), source.buffers(), strict=True))


def test_a_replaced_buffer_is_found_again():
    module = holding(center=torch.zeros(2))
    tensors, views = bound(module)
    tensors.copy(views, out=True)
    module.center = module.center + 1
    tensors.copy(views, out=True)
    assert views[0].tolist() == [1, 1] and not tensors.outgrown


@pytest.mark.parametrize("other", [torch.ones(3, dtype=torch.bfloat16), torch.full((2,), 1.001), None])
def test_a_buffer_that_no_longer_fits_is_left_alone(other):
    module = holding(bank=torch.zeros(2, dtype=torch.bfloat16))
    tensors, views = bound(module)
    module.bank = other
    tensors.copy(views, out=False)
    assert tensors.outgrown and module.bank is other and (other is None or other.all())


def test_a_new_buffer_asks_for_a_new_layout_and_a_grown_cache_does_not():
    module = holding()
    module.register_buffer("cache", torch.ones(1), persistent=False)
    tensors, views = bound(module)
    module.cache = torch.ones(2)
    tensors.copy(views, out=True)
    assert tensors.misfits == {0} and not tensors.outgrown
    module.register_buffer("late", torch.ones(1))
    tensors.copy(views, out=True)
    assert tensors.outgrown


def test_a_rank_makes_room_for_what_another_has_made():
    ahead, behind = nn.Linear(3, 2), nn.LazyLinear(2)
    ahead.register_buffer("late", torch.ones(4))
    ahead.register_buffer("total", torch.tensor(0.5))
    behind.register_buffer("total", torch.tensor(0))
    tensors, views = bound(ahead)
    tensors.copy(views, out=True)
    bound(behind, like=ahead)[0].copy(views, out=False)
    assert all(getattr(behind, name).equal(tensor) for name, tensor in ahead.state_dict().items())
    with pytest.raises(RuntimeError, match=r"tensor weight of shape \(2, 3\) that this rank lacks"):
        bound(nn.Linear(4, 2), like=ahead)


def test_the_buffers_in_a_recovery_file_of_an_earlier_release_load():
    """0.2.0 wrote it, and kept every floating buffer as it keeps statistics: half precision as float32."""
    with open(ROOT / "tests" / "stored" / "release-0.2.0" / "buffers.recovery", "rb") as file:
        layout, _, average = recovery.read(file, file.name)
    module = nn.BatchNorm1d(2)
    module.register_buffer("queue", torch.zeros(3, dtype=torch.bfloat16))
    module.register_buffer("center", torch.zeros(2))
    Tensors(module, layout, CPU).copy(views_of(torch.from_numpy(average), layout), out=False)
    assert [buffer.tolist() for buffer in module.buffers()] == [[1, 2], [3, 4], 5, [0.5, -torch.inf, 7], [8, 9]]
