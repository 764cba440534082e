import pytest
import torch

from lightning_flodl.rank import gauges

EXTRA = 64 * 2**20


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_peak_counts_a_tensor_and_stays_below_the_capacity(kind):
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    held = torch.ones(EXTRA, dtype=torch.uint8, device=kind)
    gauge = gauges.read(held.device)
    assert gauge.name.strip() not in ("", "auto", kind)
    assert held.nbytes <= gauge.peak < gauge.capacity
