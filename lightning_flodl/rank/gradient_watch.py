"""Tells which gradients a script has edited between the backward pass and the optimizer's step.

A script that masks or projects a gradient keeps its weights in a subspace, which no move of ours may leave. Scaling a
whole gradient, as clipping by norm and loss scaling do, is no edit.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from . import torch_internals

_SAMPLE = 64


@lru_cache(maxsize=1024)
def _places(count: int, device: torch.device) -> Tensor:
    return torch.randint(count, (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu").to(device)


def _sketch(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A fixed sample of the gradient's values, and the count of all its values that are not zero."""
    real = torch.view_as_real(gradient.detach()) if gradient.is_complex() else gradient.detach()
    return real.take(_places(real.numel(), real.device)), real.count_nonzero()


def _stacked(sketches: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Stack the samples and the counts on the CPU. Each sample is scaled to length 1, unless it is all zero."""
    device = sketches[0][0].device
    values, counts = (torch.stack([each.to(device) for each in column]).cpu() for column in zip(*sketches, strict=True))
    return torch.nn.functional.normalize(values.double(), eps=1e-100), counts


def _is_sketched(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.layout == torch.strided and gradient.numel() > 0


class GradientWatch:
    """Watches the gradient of each of the `parameters`, until that one is settled or the watch is closed."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._sketches: dict[int, tuple[Tensor, Tensor]] = {}
        self._hooks: dict[int, RemovableHandle] = {
            id(each): each.register_post_accumulate_grad_hook(self._note) for each in parameters if each.requires_grad
        }

    @property
    def is_done(self) -> bool:
        return not self._hooks

    def settle(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Stop watching those that have a finite gradient. Returns the ones where it is as a backward pass left it.

        A tensor's own hook counts as an edit.
        """
        ready = [each for each in parameters if id(each) in self._hooks and each.grad is not None]
        known = [each for each in ready if not torch_internals.has_hooks(each)]
        unedited = [each for each in known if not _is_sketched(each.grad)]
        dense = [each for each in known if _is_sketched(each.grad) and id(each) in self._sketches]
        if dense:
            before, counts_before = _stacked([self._sketches[id(each)] for each in dense])
            after, counts_after = _stacked([_sketch(each.grad) for each in dense if each.grad is not None])
            if not (before + after).isfinite().all():  # A GradScaler skips this step.
                return []
            rounding = torch.tensor([4 * torch.finfo(each.dtype).eps + 1e-6 for each in dense], device="cpu")
            are_alike = ((before - after).abs().amax(1) <= rounding) & (counts_before == counts_after)
            unedited += [each for each, is_alike in zip(dense, are_alike.tolist(), strict=True) if is_alike]
        for key in set(map(id, ready)):
            self._hooks.pop(key).remove()
        return unedited

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _note(self, parameter: Tensor) -> None:
        if parameter.grad is not None and _is_sketched(parameter.grad):
            self._sketches[id(parameter)] = _sketch(parameter.grad)
