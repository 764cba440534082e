"""Fingerprints, the watch over frozen tensors, and copies that go piece by piece."""

import pytest
import torch
from torch import nn

from lightning_flodl.engine.checkpoint import held
from lightning_flodl.rank import torch_internals
from lightning_flodl.rank.frozen import Frozen, candidates, fingerprint


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64])
def test_a_fingerprint_follows_the_values_and_not_their_place_in_memory(dtype):
    values = (torch.randn(64, 1021, generator=torch.Generator().manual_seed(0)) * 50).to(dtype)
    shifted = torch.cat([values.new_zeros(1), values.flatten()])[1:].view_as(values)
    assert fingerprint(values) == fingerprint(shifted) == fingerprint(values.T.contiguous().T)
    poked = values.clone()
    poked[40, 7] += 1
    others = [poked, -values, values.flip(0), values.roll(8, 1), values.view(1021, 64)]
    assert len({fingerprint(each) for each in (values, *others)}) == 1 + len(others)


def watched(windows):
    module = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)).requires_grad_(False)
    frozen = Frozen(module, candidates(module))
    for _ in range(windows):
        frozen.after_window(3)
    assert frozen.prints.keys() == dict(module.named_parameters()).keys() and not frozen.steps
    return module[0].weight, frozen


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.mul_(0.999),
        lambda weight: setattr(weight, "data", weight.data.index_fill(0, torch.tensor([1]), 0)),
        lambda weight: weight[0, 0].zero_(),
    ],
)
def test_a_change_is_seen_in_its_own_window(change):
    weight, frozen = watched(windows=5)
    change(weight)
    frozen.after_window(3)
    assert (frozen.thawed, frozen.steps) == ({"0.weight"}, 3)


def test_one_value_through_data_is_seen_by_the_next_thorough_check():
    weight, frozen = watched(windows=14)
    weight.data[0, 0] = 5
    frozen.after_window(3)
    assert not frozen.thawed
    frozen.after_window(3)
    assert frozen.thawed == {"0.weight"}


def test_a_tensor_that_only_moves_stays_frozen():
    weight, frozen = watched(windows=5)
    weight.data = weight.data.clone()
    frozen.after_window(3)
    assert not frozen.thawed


def test_what_the_other_side_holds_is_named_and_not_sent():
    sender, receiver = (nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)) for _ in range(2))
    receiver[0].load_state_dict(sender[0].state_dict())
    checkpoint = {"state_dict": sender.bfloat16().state_dict(), "epoch": 3}
    keys = held.matching(receiver, held.prints_of(checkpoint))
    assert keys == {"0.weight", "0.bias"} == held.keys_of(checkpoint, list(sender[0].parameters()))
    sent = held.without(checkpoint, keys)
    assert [isinstance(each, torch.Tensor) for each in sent["state_dict"].values()] == [False, False, True, True]
    arrived = held.complete(sent, receiver)
    torch.testing.assert_close(arrived, checkpoint, atol=0, rtol=0)
    assert arrived["state_dict"]._metadata == checkpoint["state_dict"]._metadata


def test_a_conversion_goes_piece_by_piece(monkeypatch):
    source, sizes, stock = torch.randn(3, 100, 2).bfloat16(), [], torch.Tensor.copy_
    monkeypatch.setattr(torch_internals, "PIECE_BYTES", 300)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda to, *more, **how: sizes.append(stock(to, *more, **how).nbytes))
    torch_internals.copy_across([target := torch.zeros(3, 100, 2)], [source])
    assert target.equal(source.float()) and len(sizes) == 8 and max(sizes) <= 312
