"""Checks that a device works, by running a kernel on it.

`torch.cuda.is_available()` is also true for a card for which the installed build of torch has no kernels.
"""

import re

import torch

_INDEX = "https://download.pytorch.org/whl"
_SELECTOR = "https://pytorch.org/get-started/locally/"
# The compute capabilities that torch's published builds serve, by PYTORCH_RELEASES_CODE_CC in torch.cuda.
_OLDEST_IN_CUDA_12_6 = (5, 0)
_OLDEST_IN_CUDA_13 = (7, 5)
_NEWEST_MAJOR_IN_CUDA_13 = 12
_JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7))
_FIRST_RELEASE_WITHOUT_CUDA_12_6 = (2, 15)

_NO_KERNEL = re.compile("no kernel image|invalid device function|named symbol not found|NoBinaryForGpu")
_OLD_DRIVER = re.compile("driver on your system is too old|driver version is insufficient|unsupported toolchain")


def problem_with(device: torch.device) -> str:
    """Says why the device cannot be used, and what to do about it. The text is empty if it works."""
    if device.type != "cuda":
        return ""
    try:
        total = torch.ones(2, device=device).sum().item()
    except Exception as error:  # torch raises AssertionError and classes of its own, besides RuntimeError.
        return _explain(device, str(error).strip().partition("\n")[0] or type(error).__name__)
    if total != 2:
        return f"{_describe(device)} gave {total} for 1 + 1. Check the card and its driver."
    return ""


def _explain(device: torch.device, cause: str) -> str:
    card = _describe(device)
    build = _installed_build()
    if "out of memory" in cause:
        return f"{card} is out of memory before any work has begun. End what else uses it, or take another card."
    if "busy or unavailable" in cause:
        return f"{card} is busy: another process has it to itself, or it is unavailable. Free it, or take another card."
    if _OLD_DRIVER.search(cause):
        return (
            f"{card} has a driver that is too old for {build}. Update the driver, or install a build for an older "
            f"CUDA, which {_SELECTOR} lists."
        )
    if "not compiled with CUDA" in cause:
        return f"{card} cannot be driven by {build}. Install a build for your GPU, which {_SELECTOR} lists."
    if _NO_KERNEL.search(cause):
        return f"{card} cannot be driven by {build}, which has no kernels for it. {_build_to_install(device)}"
    return f"{card} failed to run a kernel under {build}: {cause.rstrip('.')}. Check the card and its driver."


def _capability(device: torch.device) -> tuple[int, int] | None:
    try:
        return torch.cuda.get_device_capability(device)
    except Exception:  # Where CUDA does not start, it tells nothing of the card.
        return None


def _describe(device: torch.device) -> str:
    capability = _capability(device)
    if capability is None:
        return f"The device {device}"
    major, minor = capability
    return f"The device {device} ({torch.cuda.get_device_name(device)}, compute capability {major}.{minor})"


def _installed_build() -> str:
    if torch.version.hip:
        return f"torch {torch.__version__} for ROCm {torch.version.hip}"
    if torch.version.cuda:
        return f"torch {torch.__version__} for CUDA {torch.version.cuda}"
    return f"torch {torch.__version__} for the CPU"


def _build_to_install(device: torch.device) -> str:
    capability = _capability(device)
    if torch.version.hip or capability is None or capability[0] > _NEWEST_MAJOR_IN_CUDA_13:
        return f"Install a build that supports it: see {_SELECTOR}"
    if capability in _JETSONS:
        return "Install NVIDIA's own build of torch for Jetson."
    if capability < _OLDEST_IN_CUDA_12_6:
        return "No supported release of torch has a build for so old a card. Leave it out."
    release = str(torch.__version__).partition("+")[0]
    # The suffix is part of the requirement, or pip would be content with the build that it finds installed.
    if capability >= _OLDEST_IN_CUDA_13:
        return f"Install the build for CUDA 13.0: pip install torch=={release}+cu130 --index-url {_INDEX}/cu130"
    is_too_new = tuple(map(int, release.split(".")[:2])) >= _FIRST_RELEASE_WITHOUT_CUDA_12_6
    requirement = '"torch<2.15"' if is_too_new else f"torch=={release}+cu126"
    return f"Install the build for CUDA 12.6: pip install {requirement} --index-url {_INDEX}/cu126"
