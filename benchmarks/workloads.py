"""The models and data of the quality benchmark: the examples' own, and a fine-tune."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch.nn.functional import cross_entropy, interpolate
from torch.utils.data import DataLoader, TensorDataset

from examples import gpt, mnist

BATCH = 16
# Runs that are compared need one text, and the standard library differs between Pythons.
TEXT = os.environ.get("GPT_TEXT")


@dataclass(frozen=True)
class Workload:
    """`model` takes a factor on the script's learning rate. `held_out` is how many samples a validation has."""

    model: Callable[[float], L.LightningModule]
    data: Callable[[], tuple[TensorDataset, TensorDataset]]
    held_out: int

    def loaders(self, batches: int = 1) -> tuple[DataLoader, DataLoader]:
        train, held_out = self.data()
        return DataLoader(train, batches * BATCH, shuffle=True), DataLoader(
            TensorDataset(*held_out[: self.held_out]), 128
        )


class Convnet(mnist.Classifier):
    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", cross_entropy(self.net(batch[0]), batch[1]), sync_dist=True)


class FineTune(L.LightningModule):
    """timm's ResNet-18, pretrained on ImageNet. RESNET18 may name a copy of its weights."""

    def __init__(self, factor: float) -> None:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
        from torchvision.models import resnet18

        super().__init__()
        self.lr, self.net = 2e-4 * factor, resnet18()
        weights = os.environ.get("RESNET18") or hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        self.net.load_state_dict(load_file(weights))
        self.net.fc = torch.nn.Linear(512, 10)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images = interpolate(batch[0], size=64, mode="bilinear").expand(-1, 3, -1, -1)
        return cross_entropy(self.net(4 * images - 2), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Perceptron(L.LightningModule):
    """With BatchNorm, weight decay and a warm-up it survives a rate that is far too high, and wanders widely at it."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        nn, self.lr = torch.nn, 0.02 * factor
        layers = [(nn.Linear(width, 96, bias=False), nn.BatchNorm1d(96), nn.ReLU()) for width in (784, 96)]
        self.net = nn.Sequential(nn.Flatten(), *layers[0], *layers[1], nn.Linear(96, 10))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), self.lr, momentum=0.9, weight_decay=5e-4)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(20 * (n + 1) / steps, 1 - n / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Idle(L.LightningModule):
    """As many parameters as the GPT, and hardly any work: with a sleep, it measures throughput apart from quality."""

    def __init__(self, _: float) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 64))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), 1e-3)


def noise() -> tuple[TensorDataset, TensorDataset]:
    return (TensorDataset(torch.randn(1, 512).expand(60_000, -1)),) * 2


@cache
def clothes() -> tuple[TensorDataset, TensorDataset]:
    """Zalando's Fashion-MNIST. Its 10,000 held-out images tell losses apart that the example's 1,000 digits cannot."""
    folder = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    if not (folder / "train-images-idx3-ubyte.gz").exists():
        raise SystemExit(
            f"Fashion-MNIST is not in {folder}. Run `apt install dataset-fashion-mnist`, "
            "or set FASHION_MNIST to a folder with its four .gz files."
        )

    def read(name: str, header: int) -> torch.Tensor:
        return torch.frombuffer(bytearray(gzip.decompress((folder / name).read_bytes())), dtype=torch.uint8)[header:]

    train, held_out = (
        TensorDataset(
            read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28) / 255,
            read(f"{part}-labels-idx1-ubyte.gz", 8).long(),
        )
        for part in ("train", "t10k")
    )
    return train, held_out


WORKLOADS = {
    "gpt": Workload(lambda factor: gpt.GPT(96, 2, 64, 2e-3 * factor), cache(partial(gpt.passages, 64, TEXT)), 2048),
    "convnet": Workload(lambda factor: Convnet(32, 0.02 * factor), clothes, 10_000),
    "perceptron": Workload(Perceptron, clothes, 10_000),
    "idle": Workload(Idle, noise, 10_000),
    "finetune": Workload(FineTune, clothes, 4096),
}
