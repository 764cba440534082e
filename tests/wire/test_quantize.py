"""Steps in 8 and in 4 bits."""

import numpy as np
import pytest

from lightning_flodl.wire import quantize


@pytest.mark.parametrize("bits", quantize.BITS.values())
@pytest.mark.parametrize("count", [16, 64, 80, 2**16])
@pytest.mark.parametrize("size", [1e-42, 1e-30, 1e-3, 1e30])
def test_the_decoded_values_and_the_error_add_up_to_the_step(bits, count, size):
    rng = np.random.default_rng(count)
    values = (rng.normal(0, size, count) * rng.integers(0, 2, count)).astype(np.float32)
    data = quantize.encode(values, bits, error := np.empty_like(values))
    decoded = quantize.decode(data, bits, count)
    assert np.array_equal(values - decoded, error) and not decoded[values == 0].any()
    assert np.abs(error).max() <= max(0.505 * np.abs(values).max() / (2 ** (bits - 1) - 1), 2.0**-120)
    assert len(data) == -(-count // 64) * (2 + 8 * bits) != values.nbytes
