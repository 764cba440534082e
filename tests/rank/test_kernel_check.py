"""What the check of a device says, against a mock of torch.cuda."""

import pytest
import torch

from lightning_flodl.rank.kernel_check import problem_with

CARD = torch.device("cuda:1")
NO_KERNEL = RuntimeError("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors")


@pytest.fixture
def mock_card(monkeypatch):
    """Returns the devices on which a kernel was asked for."""
    real_ones = torch.ones

    def install(error, capability=(6, 1), version="2.13.0+cu130", cuda="13.0"):
        asked = []

        def ones(size, device):
            asked.append(device)
            if error:
                raise error
            return real_ones(size)

        def get_capability(device):
            if capability is None:
                raise error
            return capability

        monkeypatch.setattr(torch, "ones", ones)
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Some Card")
        return asked

    return install


def test_a_device_that_works_has_no_problem(mock_card):
    asked = mock_card(None)
    assert problem_with(CARD) == problem_with(torch.device("cpu")) == ""
    assert asked == [CARD]


@pytest.mark.parametrize(
    ("capability", "version", "cuda", "fix"),
    [
        ((6, 1), "2.13.0+cu130", "13.0", "torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"),
        ((7, 0), "2.15.1", "13.2", '"torch<2.15" --index-url https://download.pytorch.org/whl/cu126'),
        ((12, 0), "2.11.0+cu126", "12.6", "torch==2.11.0+cu130 --index-url https://download.pytorch.org/whl/cu130"),
        ((3, 7), "2.13.0", "13.0", "so old a card"),
        ((8, 7), "2.13.0", "13.0", "Jetson"),
        ((13, 0), "2.13.0", "13.0", "Install a build that supports it"),
    ],
)
def test_a_card_without_kernels_is_told_which_build_to_install(mock_card, capability, version, cuda, fix):
    mock_card(NO_KERNEL, capability, version, cuda)
    problem = problem_with(CARD)
    assert "cuda:1 (Some Card, compute capability {}.{})".format(*capability) in problem
    assert f"cannot be driven by torch {version} for CUDA {cuda}" in problem
    assert fix in problem


@pytest.mark.parametrize(
    ("error", "capability", "text"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB"), (6, 1), "is out of memory"),
        (RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable"), (6, 1), "is busy"),
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12040)."), None, "Update the driver"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered\nmore"), (9, 0), "ECC error encountered. Check"),
    ],
)
def test_other_faults_are_not_blamed_on_missing_kernels(mock_card, error, capability, text):
    mock_card(error, capability)
    problem = problem_with(CARD)
    assert text in problem
    assert "cannot be driven" not in problem


@pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a build of torch for the CPU")
def test_a_build_for_the_cpu_is_named():
    assert f"cannot be driven by torch {torch.__version__} for the CPU" in problem_with(CARD)
