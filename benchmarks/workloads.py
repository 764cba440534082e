"""The workloads of the quality benchmark: a model, its data and its batch size."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch.utils.data import DataLoader, TensorDataset

from . import datasets, models


@dataclass(frozen=True)
class Workload:
    """`model` takes a factor on the script's learning rate. A validation has at most `held_out` samples."""

    model: Callable[[float], models.Model]
    data: Callable[[], datasets.Data]
    held_out: int
    batch: int = 16
    validation_batch: int = 128

    def loaders(self) -> tuple[DataLoader, DataLoader]:
        train, held_out = self.data()
        validated = TensorDataset(*held_out[: self.held_out])
        return DataLoader(train, self.batch, shuffle=True), DataLoader(validated, self.validation_batch)


WORKLOADS = {
    "gpt": Workload(models.GPT, datasets.standard_library, 2048),
    "convnet": Workload(models.Convnet, datasets.clothes, 10_000),
    "large_gpt": Workload(models.LargeGPT, datasets.packages, 2048, batch=32),
    "resnet20": Workload(models.ResNet20, datasets.clothes, 10_000, batch=128, validation_batch=1000),
    "distilgpt2": Workload(models.DistilGPT2, datasets.code_and_prose, 128, batch=8, validation_batch=16),
    "lora": Workload(models.Lora, datasets.code_and_prose, 128, batch=8, validation_batch=16),
    "resnet18": Workload(models.ResNet18, datasets.clothes, 4096, validation_batch=512),
    "muon": Workload(models.MuonGPT, datasets.standard_library, 2048),
    "tables": Workload(models.Tables, datasets.standard_library, 2048),
    "gan": Workload(models.GAN, datasets.clothes_and_noise, 10_000, batch=64, validation_batch=10_000),
    "perceptron": Workload(models.Perceptron, datasets.clothes, 10_000, validation_batch=1000),
}
