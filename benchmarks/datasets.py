"""The data of the quality benchmark. Each function returns the samples to train on, and those that are held out."""

from __future__ import annotations

import gzip
import os
import random
import sysconfig
from functools import cache
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from examples import gpt

Data = tuple[TensorDataset, TensorDataset]

# Runs that are compared need one text, and the standard library differs between Pythons.
TEXT = os.environ.get("GPT_TEXT")
DISTILGPT2 = os.environ.get("DISTILGPT2", "distilbert/distilgpt2")
PACKAGES_BYTES = 70_000_000
BYTES_OF_A_FILE = 40_000
NOISE_WIDTH = 32


@cache
def standard_library() -> Data:
    return gpt.passages(64, TEXT)


@cache
def packages() -> Data:
    """The source of the installed packages, as bytes. With too few of them, the large GPT sees its text repeatedly."""
    paths = sorted(Path(torch.__file__).resolve().parents[1].glob("**/*.py"))
    random.Random(0).shuffle(paths)
    text = bytearray()
    while paths and len(text) < PACKAGES_BYTES:
        text += paths.pop().read_bytes()[:BYTES_OF_A_FILE]
    rows = torch.frombuffer(text, dtype=torch.uint8).unfold(0, 257, 257)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return TensorDataset(rows[4096:]), TensorDataset(rows[:4096])


@cache
def code_and_prose() -> Data:
    """Tokens of the standard library. Beside each held-out passage is one of English, which a fine-tune may forget."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2)

    def passages(paths: list[Path]) -> torch.Tensor:
        files = tokenizer([path.read_text() for path in paths], verbose=False).input_ids
        rows = torch.tensor([token for file in files for token in file]).unfold(0, 128, 128)
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]

    paths = sorted(Path(TEXT or sysconfig.get_path("stdlib")).glob("*.py"))
    prose = passages([Path("/usr/share/common-licenses", name) for name in ("GPL-3", "Apache-2.0", "GFDL", "MPL-2.0")])
    train = passages([path for number, path in enumerate(paths) if number % 10])
    return TensorDataset(train), TensorDataset(passages(paths[::10])[: len(prose)], prose)


@cache
def clothes() -> Data:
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


@cache
def clothes_and_noise() -> Data:
    generator = torch.Generator().manual_seed(0)
    train, held_out = (
        TensorDataset(part.tensors[0].flatten(1), torch.randn(len(part), NOISE_WIDTH, generator=generator))
        for part in clothes()
    )
    return train, held_out
