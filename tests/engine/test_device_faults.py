"""Which errors cost one rank, and which end the run as a bug."""

from multiprocessing.resource_sharer import DupFd

import pytest
import torch

from lightning_flodl.engine.lifecycle import devices
from lightning_flodl.engine.lifecycle.faults import is_machine_fault
from lightning_flodl.sidecar.config import UNUSABLE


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


def test_a_worker_that_dies_while_it_hands_a_batch_over_is_a_machine_fault(tmp_path):
    handed = DupFd.__new__(DupFd)
    handed._id = (str(tmp_path / "a dead worker's socket"), 1)
    with pytest.raises(FileNotFoundError) as caught:
        handed.detach()
    assert is_machine_fault(caught.value) and not is_machine_fault(FileNotFoundError("a wrong path"))


@pytest.mark.parametrize(("old", "taken"), [((), (0, 1, 2)), ((0, 1), (2,)), ((0, 1, 2), (0, 1, 2))])
def test_a_plain_scripts_own_process_takes_the_first_card_that_works(monkeypatch, old, taken):
    monkeypatch.setenv(UNUSABLE, "")
    monkeypatch.setattr(devices, "problem_with", lambda device: "It is too old." if device.index in old else "")
    cards = [torch.device("cuda", index) for index in range(3)]
    assert devices.from_first_usable(cards) == devices.assigned(cards) == [cards[index] for index in taken]
