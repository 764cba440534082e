"""Fingerprints of samples tell another order from all that differs between sound hosts."""

import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from lightning_flodl.engine.loaders import overlap
from lightning_flodl.engine.loaders.forking import run_in_fork
from lightning_flodl.engine.loaders.samples import difference, fingerprint


class Files:
    def __init__(self, read, host, shuffled=False):
        self.read, self.host, self.files = read, host, list(range(400))
        if shuffled:
            random.Random(1).shuffle(self.files)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.read(self.files[index], self.host)


def image(file):
    return torch.rand(3, 8, 8, generator=torch.Generator().manual_seed(file))


def unseedable_flip(file, host):
    return image(file).flip(0) if os.urandom(1)[0] < 128 else image(file)


@pytest.mark.parametrize(
    "read",
    [
        lambda file, host: image(file) + torch.randn(3, 8, 8) * random.random() + np.random.rand(),
        lambda file, host: {"image": unseedable_flip(file, host), "label": file % 10},
        lambda file, host: (image(file) + np.random.default_rng().normal(), file, time.time()),
        lambda file, host: (f"/mnt/host{host}/{file}.png", f"host{host}", host, None),
        lambda file, host: image(file).to(torch.bfloat16 if host else torch.float64),
        lambda file, host: (image(file) * 250).byte() + (image(file + 1000 * host) < 0.1),
        lambda file, host: (torch.full((9,), 1 + 1e-7 * (file + host) % 3e-7), [file] * (file % 5)),
    ],
    ids=["seeded noise", "flips", "noise", "paths", "rounding", "decoder", "tokens"],
)
def test_only_another_order_differs(read):
    ours, twin, other = (fingerprint(DataLoader(Files(read, *how))) for how in ([0], [1], [1, True]))
    assert not difference(ours, twin)
    assert "differs at" in difference(ours, other)


def test_a_list_of_files_in_another_order_overlaps_and_random_labels_do_not():
    ours, theirs = Files(None, 0), Files(None, 0, shuffled=True)
    assert overlap.moved(ours, overlap.entries(theirs)) == "dataset.files"
    assert not overlap.moved(ours, overlap.entries(ours))
    ours.files, theirs.files = (np.random.default_rng(seed).integers(400, size=400) for seed in (0, 1))
    assert not overlap.moved(ours, overlap.entries(theirs))


def test_reading_leaves_no_trace(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number}\n" for number in range(10**5)))
    read = []
    with (tmp_path / "lines").open() as lines:

        def sample(file, host):
            read.append(lines.read(2000))
            return file

        state = torch.get_rng_state()
        assert fingerprint(DataLoader(Files(sample, 0)))
        assert not read and lines.readline() == "0\n" and torch.get_rng_state().equal(state)


def test_a_dataset_that_opens_its_files_in_workers_is_read():
    def open_files(worker):
        get_worker_info().dataset.read = lambda file, host: file

    assert fingerprint(DataLoader(Files(None, 0), num_workers=1, worker_init_fn=open_files))


@pytest.mark.parametrize("function", [lambda: 1 / 0, lambda: os._exit(1), lambda: time.sleep(60)])
def test_a_fork_that_fails_or_hangs_gives_nothing(function):
    assert run_in_fork(function, 0.3) is None
