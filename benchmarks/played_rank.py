"""A rank without a Trainer, whose batches and rates are known beforehand. On a GPU its step is one CUDA graph."""

from __future__ import annotations

import copy

import lightning as L
import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_flodl.core.averaging.layout import STATISTIC, TRAINED, lay_out
from lightning_flodl.rank.tensors import describe, walk

from .models import Model


def optimizers_and_rates(model: Model, steps: int) -> tuple[list[Optimizer], Tensor]:
    """The model's optimizers at their full rate, and the share of it that their schedule gives each step."""
    model.trainer = L.Trainer(accelerator="cpu", devices=1, max_steps=steps, max_epochs=-1, barebones=True)
    configured = model.configure_optimizers()
    entries = configured if isinstance(configured, list) else [configured]
    scheduler = entries[0]["lr_scheduler"]["scheduler"]
    rates = []
    for _ in range(steps):
        rates.append(scheduler.get_last_lr()[0] / scheduler.base_lrs[0])
        scheduler.step()
    optimizers = [entry["optimizer"] for entry in entries]
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        group["lr"] = group["initial_lr"]
        if "capturable" in group and model.device.type == "cuda":
            group.update(capturable=True, fused=True)
    return optimizers, torch.tensor(rates)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def add_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_add_(targets, sources)


class PlayedRank:
    """Its n-th step is on the `samples[n]` of the `data`, at the rate of the schedule's step `ticks[n]`."""

    def __init__(
        self, model: Model, data: list[Tensor], samples: Tensor, ticks: Tensor, *, steps: int, decays: bool
    ) -> None:
        self.model = copy.deepcopy(model).train()
        self.model.configure_model()
        self.optimizers, rates = optimizers_and_rates(self.model, steps)
        specs = describe(self.model, None)
        tensors = {name: tensor.detach() for name, tensor, *_ in walk(self.model)}
        self.layout = lay_out([spec for spec in specs if spec.kind == TRAINED], momentum=False)
        self.trained = [tensors[spec.name] for spec in self.layout.tensors]
        self.statistics = [tensors[spec.name] for spec in specs if spec.kind == STATISTIC]
        self.summed_loss = torch.zeros((), device=model.device)
        self._data = data
        self._samples = samples.to(model.device)
        self._rates = (rates if decays else rates.cummax(0).values)[ticks].to(model.device)
        self._taken = torch.zeros(1, dtype=torch.long, device=model.device)
        self._before = [each.clone() for each in self.trained]
        self._graph = self._capture(model) if model.device.type == "cuda" else None

    def take_steps(self, count: int) -> None:
        for _ in range(count):
            self._step() if self._graph is None else self._graph.replay()

    def close(self) -> None:
        if self._graph is not None:
            self._graph.reset()

    def _step(self) -> None:
        """A graph cannot change an optimizer's rate. So the step is taken at the full rate, and then shortened."""
        samples = self._samples.index_select(0, self._taken)[0]
        self.model.zero_grad()
        loss = self.model.loss([column.index_select(0, samples) for column in self._data])
        loss.backward()
        copy_all(self._before, self.trained)
        for optimizer in self.optimizers:
            optimizer.step()
        torch._foreach_sub_(self.trained, self._before)
        torch._foreach_mul_(self.trained, self._rates.index_select(0, self._taken)[0])
        add_all(self.trained, self._before)
        self.summed_loss += loss.detach()
        self._taken += 1

    def _capture(self, original: Model) -> torch.cuda.CUDAGraph:
        """The steps that warm the kernels up are undone."""
        for _ in range(2):
            self._step()
        self.model.zero_grad()
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        try:
            self._step()
        finally:
            graph.capture_end()
        self.model.load_state_dict(original.state_dict())
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        for tensor in (self._taken, self.summed_loss, *(each for state in states for each in state.values())):
            tensor.zero_()
        return graph
