"""Which errors cost one rank, and which end the run as a bug."""

import pytest

from lightning_flodl.plugin.lifecycle.halting import is_machine_fault


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("CUDA error: unspecified launch failure", True),
        ("HIP error: unspecified launch failure", True),
        ("HIPBLAS_STATUS_ALLOC_FAILED when calling `hipblasCreate(handle)`", True),
        ("miopenStatusInternalError", True),
        ("HIP error: device-side assert triggered", False),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_device_faults_on_cuda_and_rocm(text, fault):
    assert is_machine_fault(RuntimeError(text)) == fault
