import pytest
import torch

from .runs import Probe

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_it_finds_the_pieces_that_a_real_card_holds(processes, precision):
    """The hungry rank has 768 MiB, and takes 256 MiB for each sample. The allocator may waste as much again."""
    probe = Probe(processes, hungry=[False, True], trainer={"accelerator": "auto", "precision": precision})
    probe.start("--json", "--devices", "cuda:0,cuda:0")
    report = probe.report()
    whole, hungry = report["ranks"]
    assert whole["micro_batch"] is None and (size := hungry["micro_batch"]) in (1, 2)
    assert hungry["name"] == torch.cuda.get_device_name(0) and size * 2**28 <= hungry["peak_bytes"] <= 3 * 2**28
    assert f"--devices cuda:0,cuda:0 --micro-batch none,{size}" in report["command"]
