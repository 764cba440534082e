"""The engine trains real ranks from a loop that has no Trainer."""

import json
from collections import Counter

import pytest
import torch
from torch.utils.data import DistributedSampler

from rig.processes import SECRET, free_port
from tests.engine import loop


def run(processes, mode, fatal_step=-1):
    options = ["--devices", 2, "--bind", "127.0.0.1", "--port", free_port()]
    launcher = processes.cli("launch", *options, loop.__file__, mode, fatal_step, env={"FLODL_SECRET": SECRET})
    launcher.succeeds()
    return [json.loads(path.read_text()) for path in sorted(processes.folder.glob("rank*.json"))]


def samples_of(batches):
    return Counter(sample for batch in batches for sample in batch)


def test_a_plain_loop_gets_each_sample_once_and_one_model(processes):
    fast, slow = run(processes, "cpu_cadence")
    assert samples_of(fast["seen"] + slow["seen"]) == dict.fromkeys(range(loop.SAMPLES), loop.EPOCHS)
    assert len(fast["seen"]) > len(slow["seen"])
    assert fast["weights"] == slow["weights"] == pytest.approx([1.0] * 4, abs=0.01)
    assert not {"lightning", "pytorch_lightning", "lightning_utilities", "torchmetrics"} & set(fast["modules"])


def test_a_plain_loop_outlives_a_rank(processes):
    (survivor,) = run(processes, "cpu_cadence", fatal_step=5)
    assert (processes.folder / "died").exists()
    assert 0 <= loop.EPOCHS * loop.SAMPLES // loop.BATCH - len(survivor["seen"]) <= 5
    assert survivor["weights"] == pytest.approx([1.0] * 4, abs=0.01)


def test_a_plain_loop_in_a_sync_mode_gets_the_batches_of_ddp(processes):
    ranks = run(processes, "cpu_sync")
    for rank, result in enumerate(ranks):
        sampler = DistributedSampler(range(loop.SAMPLES), 2, rank)
        expected = []
        for epoch in range(loop.EPOCHS):
            sampler.set_epoch(epoch)
            expected += torch.tensor(list(sampler)).view(-1, loop.BATCH).tolist()
        assert result["seen"] == expected
    assert ranks[0]["weights"] == ranks[1]["weights"]
