"""The comparison of a step with its halves, on plain modules."""

import copy

import pytest
import torch
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from lightning_flodl.core.probe.loss import MEAN, OTHER, SUM, TOKEN_MEAN, UNKNOWN, Loss, agreed
from lightning_flodl.engine.probe import halves
from lightning_flodl.plugin.probe.samples import Samples

SAMPLES = 17


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(halves, "MOST_SECONDS", 1e9)
    monkeypatch.setattr(halves, "MOST_ROUNDS", 30)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def judged(loss_of, *layers, samples=SAMPLES):
    """`loss_of` gets the module, its outputs and the labels. The later samples have fewer labels that count."""
    module = nn.Sequential(nn.Linear(6, 8), *layers, nn.LazyLinear(5))
    module.register_buffer("seen", torch.zeros(()))
    module.steps = 0
    inputs, labels = torch.randn(SAMPLES, 6), torch.randint(5, (SAMPLES,))
    labels[10:15] = 0
    module(inputs)
    before = copy.deepcopy(module.state_dict())

    def step(numbers):
        loss = loss_of(module, module(inputs[numbers]), labels[numbers])
        loss.backward()
        return loss.item()

    loss = halves.compare(module, step, samples)
    assert all(layer.training for layer in module.modules()) and module.steps == 0
    assert all(value.equal(before[name]) for name, value in module.state_dict().items())
    return loss


def mean(module, outputs, labels):
    return functional.cross_entropy(outputs, labels)


def with_a_penalty(module, outputs, labels):
    return mean(module, outputs, labels) + sum(each.square().sum() for each in module.parameters())


def in_16_bits(module, outputs, labels):
    return mean(module, outputs.bfloat16(), labels)


def counting_its_steps(module, outputs, labels):
    module.steps += 1
    module.seen += 1
    return mean(module, outputs, labels) * module.steps * module.seen.item()


def over_tokens(module, outputs, labels):
    return functional.cross_entropy(outputs, labels, ignore_index=0)


def summed(module, outputs, labels):
    return functional.cross_entropy(outputs, labels, reduction="sum")


def by_a_fixed_number(module, outputs, labels):
    return summed(module, outputs, labels) / 16


def contrastive(module, outputs, labels):
    return functional.cross_entropy(outputs @ outputs.flip(1).T, torch.arange(len(outputs)))


def by_the_batch_variance(module, outputs, labels):
    """The halves have nearly the whole's loss, and only the gradient tells."""
    return 100 + outputs.mean(0).square().sum().sqrt() - outputs.std(0).log().sum()


def hardest(module, outputs, labels):
    return functional.cross_entropy(outputs, labels, reduction="none").max() ** 9


def noisy(loss_of, amount=0.2):
    return lambda module, outputs, labels: loss_of(module, outputs + amount * torch.randn_like(outputs), labels)


@pytest.mark.parametrize(
    ("loss_of", "kind"),
    [
        (mean, MEAN),
        (with_a_penalty, MEAN),
        (in_16_bits, MEAN),
        (counting_its_steps, MEAN),
        (over_tokens, TOKEN_MEAN),
        (summed, SUM),
        (by_a_fixed_number, SUM),
        (contrastive, OTHER),
        (by_the_batch_variance, OTHER),
        (hardest, OTHER),
        (noisy(mean), MEAN),
        (noisy(summed), SUM),
        (noisy(contrastive), OTHER),
        (noisy(mean, 50), UNKNOWN),
        (lambda module, outputs, labels: outputs.sum() * 0, UNKNOWN),
        (lambda module, outputs, labels: outputs.mean() / 0, UNKNOWN),
    ],
)
def test_it_tells_the_kind_of_loss_despite_dropout_and_batch_norm(loss_of, kind):
    loss = judged(loss_of, nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5))
    assert loss.kind == kind, loss
    assert kind == UNKNOWN or loss.evidence.startswith("16 samples gave a loss of")


def test_a_large_and_sparse_gradient_is_compared_too():
    table = nn.Embedding(100_000, 4, sparse=True)

    def step(numbers):
        loss = table(torch.tensor(numbers) * 777 + 5).square().mean()
        loss.backward()
        return loss.item()

    assert halves.compare(table, step, 8).kind == MEAN


def test_it_says_where_it_cannot_tell():
    assert judged(mean, samples=1) == Loss(UNKNOWN, "a step on one sample has no halves")
    loss = judged(mean, nn.BatchNorm1d(8, track_running_stats=False))
    assert loss.kind == UNKNOWN and "BatchNorm" in loss.evidence


def test_one_rank_that_has_seen_no_mean_decides():
    assert [agreed(map(Loss, kinds)).kind for kinds in ([UNKNOWN, MEAN], [MEAN, OTHER], [])] == [MEAN, OTHER, UNKNOWN]


def test_each_batch_is_collated_from_fresh_samples():
    def collate(samples):
        return torch.stack([row.add_(1) for (row,) in samples])

    values = torch.arange(10.0)
    samples = Samples(CombinedLoader({"values": DataLoader(TensorDataset(values), 3, collate_fn=collate)}))
    assert [samples.batch(range(1, 5))["values"].tolist() for _ in range(2)] == [[2, 3, 1, 2]] * 2
    assert samples.count == 3 and values.equal(torch.arange(10.0))
