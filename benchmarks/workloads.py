"""The models and data of the quality benchmark: the examples' own, and the demo's."""

from __future__ import annotations

import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from examples import gpt, mnist
from lightning_flodl.demo.__main__ import CONTEXT, NextByte


@dataclass(frozen=True)
class Workload:
    """`model` takes a factor on the script's learning rate."""

    model: Callable[[float], Any]
    data: Callable[[], tuple[TensorDataset, TensorDataset]]
    batch_size: int
    loss: Callable[[Any, tuple[torch.Tensor, ...]], torch.Tensor]


class _Perceptron(NextByte):
    def training_step(self, batch: Any) -> torch.Tensor:
        text = batch[0].long()
        return cross_entropy(self.net(text[:, :-1]), text[:, -1])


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
    "convnet": Workload(
        lambda factor: mnist.Classifier(32, 0.02 * factor), clothes, 16, lambda m, b: cross_entropy(m.net(b[0]), b[1])
    ),
    "gpt": Workload(lambda factor: gpt.GPT(96, 2, 64, 2e-3 * factor), lambda: gpt.passages(64), 16, gpt.GPT.loss),
    "large_gpt": Workload(
        lambda factor: gpt.GPT(512, 6, 256, 6e-4 * factor), lambda: gpt.passages(256), 8, gpt.GPT.loss
    ),
    "perceptron": Workload(lambda _: _Perceptron(1.0), lambda: gpt.passages(CONTEXT), 128, _Perceptron.training_step),
}
