"""Tells whether a loss is a mean, by comparing the step on some samples with the steps on their two halves."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean, stdev

import torch
from torch import Tensor, nn

from ...core.probe.loss import MEAN, OTHER, SUM, TOKEN_MEAN, UNKNOWN, Loss
from ...data.randomness import rng_states
from ..overrides import Overrides

# Runs the step on the samples with these numbers, with its backward pass, and returns the loss.
Step = Callable[[range], float]

# Relative errors up to these are put down to rounding, which is coarse in 16 bits.
LOSS_TOLERANCE = 0.02
GRADIENT_TOLERANCE = 0.05
# In a mean over tokens, each half has at least this share of them.
LEAST_SHARE = 0.02
# Each parameter's gradient is folded into so many sums. A prime does not line up with the parameter's rows.
SUMS = 1021
# A step that draws random numbers is repeated, until its mean loss is known to within the tolerance.
LEAST_ROUNDS = 8
MOST_ROUNDS = 300
MOST_SECONDS = 5.0
RANDOM_TOLERANCE = 0.04
STANDARD_ERRORS = 3

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


@dataclass(frozen=True)
class _Result:
    """The loss of one step, and its gradient folded into a short vector."""

    loss: float
    gradient: Tensor


def compare(module: nn.Module, step: Step, samples: int) -> Loss:
    """Judges the kind of loss on at most `samples` samples. The module keeps its state, but not its gradients."""
    half = samples // 2
    if not half:
        return Loss(UNKNOWN, "a step on one sample has no halves")
    parts = (range(2 * half), range(half), range(half, 2 * half))
    with _steady(module):
        rewind = _rewinder(module)

        def run(numbers: range) -> _Result:
            module.zero_grad()
            try:
                return _Result(step(numbers), _gradient(module))
            finally:
                rewind()

        loss = _judge(run, parts)
    if loss.kind == OTHER and any(_has_only_batch_statistics(layer) for layer in module.modules()):
        return Loss(UNKNOWN, "BatchNorm without running statistics makes a sample's loss depend on the others")
    return loss


def _judge(run: Callable[[range], _Result], parts: tuple[range, range, range]) -> Loss:
    randomness = rng_states()
    whole, first, second = results = [run(part) for part in parts]
    if not all(math.isfinite(each.loss) and each.gradient.isfinite().all() for each in results):
        return Loss(UNKNOWN, "the loss or its gradient was not finite")
    if not any(each.gradient.any() for each in results):
        return Loss(UNKNOWN, "the gradient was zero")
    evidence = _in_words(len(parts[0]), whole.loss, first.loss, second.loss)
    share = _share_of_first(whole, first, second)
    if _are_alike(whole, _mixed(first, 0.5, second, 0.5)):
        return Loss(MEAN, evidence)
    if LEAST_SHARE < share < 1 - LEAST_SHARE and _are_alike(whole, _mixed(first, share, second, 1 - share)):
        return Loss(TOKEN_MEAN, evidence)
    if _are_alike(whole, _mixed(first, 1.0, second, 1.0)):
        return Loss(SUM, evidence)
    if rng_states() != randomness or not _are_alike(whole, run(parts[0]), strictness=10):
        return _judge_by_repeating(run, parts)
    error = _distance(whole.gradient, (first.gradient + second.gradient) / 2)
    return Loss(OTHER, f"{evidence}, whose mean gradient is off by {error:.0%}")


def _judge_by_repeating(run: Callable[[range], _Result], parts: tuple[range, range, range]) -> Loss:
    """Goes by the losses alone, since random gradients differ too much. Any mean lies between those of the halves."""
    deadline = time.monotonic() + MOST_SECONDS
    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS and time.monotonic() < deadline:
        rounds.append([run(part).loss for part in parts])
        if not all(map(math.isfinite, rounds[-1])):
            break
        if len(rounds) < LEAST_ROUNDS:
            continue
        whole, first, second = map(fmean, zip(*rounds, strict=True))
        doubt = STANDARD_ERRORS * stdev(each[0] - fmean(each[1:]) for each in rounds) / math.sqrt(len(rounds))
        gap = max(0.0, min(first, second) - whole, whole - max(first, second))
        tolerance = RANDOM_TOLERANCE * abs(whole)
        evidence = f"{_in_words(len(parts[0]), whole, first, second)}, as the mean of {len(rounds)} tries"
        if gap + doubt < tolerance:
            return Loss(MEAN, evidence)
        if gap - doubt > tolerance:
            return Loss(SUM if abs(whole - first - second) < doubt + tolerance else OTHER, evidence)
    return Loss(UNKNOWN, "the step draws random numbers, and its loss varies too much to compare")


def _in_words(samples: int, whole: float, first: float, second: float) -> str:
    return f"{samples} samples gave a loss of {whole:.4g}, and their halves {first:.4g} and {second:.4g}"


def _mixed(first: _Result, first_weight: float, second: _Result, second_weight: float) -> _Result:
    loss = first_weight * first.loss + second_weight * second.loss
    return _Result(loss, first_weight * first.gradient + second_weight * second.gradient)


def _share_of_first(whole: _Result, first: _Result, second: _Result) -> float:
    """The weight of the first half with which the halves' gradients come nearest to the whole's. It may be NaN."""
    between = first.gradient - second.gradient
    return float((whole.gradient - second.gradient) @ between / (between @ between))


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one - other).norm() / (max(float(one.norm()), float(other.norm())) or 1.0))


def _are_alike(one: _Result, other: _Result, strictness: float = 1.0) -> bool:
    has_same_loss = math.isclose(one.loss, other.loss, rel_tol=LOSS_TOLERANCE / strictness)
    return has_same_loss and _distance(one.gradient, other.gradient) <= GRADIENT_TOLERANCE / strictness


def _gradient(module: nn.Module) -> Tensor:
    """The module's gradients, folded into sums so that a large model needs no room for more of them.

    Folding is linear, so a mean of gradients stays a mean.
    """
    entries = [torch.zeros(1, dtype=torch.float64)]
    for parameter in module.parameters():
        if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            flat = gradient.flatten().real
            folded = len(flat) // SUMS * SUMS
            entries.append(flat[folded:].cpu().double())
            if folded:
                entries.append(flat[:folded].reshape(-1, SUMS).sum(0, dtype=torch.float32).cpu().double())
    return torch.cat(entries)


def _has_only_batch_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, _BATCH_NORMS) and layer.running_mean is None


def _steady(module: nn.Module) -> Overrides:
    """Switches dropout off, and BatchNorm to its running statistics. The rest of the module goes on training."""
    overrides = Overrides()
    for layer in module.modules():
        if isinstance(layer, (*_BATCH_NORMS, *_DROPOUTS, nn.MultiheadAttention)):
            overrides.patch(layer, "training", False)
        elif isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass for one that does not train.
            overrides.patch(layer, "dropout", 0.0)
    return overrides


def _rewinder(module: nn.Module) -> Callable[[], None]:
    """Makes a function that puts attributes and buffers back, so that a step does not see what the last has left."""
    attributes = [(layer, dict(vars(layer))) for layer in module.modules()]
    buffers = [
        (layer, name, buffer, buffer.detach().to("cpu", copy=True))
        for layer in module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]

    def rewind() -> None:
        for layer, before in attributes:
            vars(layer).update(before)
        for layer, name, buffer, value in buffers:
            setattr(layer, name, buffer)
            if buffer.layout == torch.strided and not buffer.cpu().equal(value):
                buffer.detach().copy_(value)

    return rewind
