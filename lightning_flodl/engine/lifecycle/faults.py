"""Tells a fault of one machine, which the run outlives, from a bug in the script, which every rank would meet."""

import errno
import re
import traceback

import torch

# A wrong path fails on every rank alike, so it is a bug and not a fault of one machine.
_MISTAKES = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError)
_DEVICE_FAULT = re.compile(
    "out of memory|can't allocate memory|(CUDA|HIP|MIOpen) error|(CUBLAS|CUDNN|HIPBLAS)_STATUS_|rocblas_status_"
    "|miopenStatus|is killed by signal|DataLoader worker .* exited unexpectedly"
)
_NO_MEMORY = re.compile("out of memory|can't allocate memory|ALLOC_FAILED")


def is_machine_fault(error: BaseException) -> bool:
    if isinstance(error, (MemoryError, torch.OutOfMemoryError)):
        return True
    # A DataLoader worker hands its tensors over by a socket. If it dies just then, any of several errors follows.
    if any(frame.filename.endswith("resource_sharer.py") for frame in traceback.extract_tb(error.__traceback__)):
        return True
    if isinstance(error, OSError):
        return not isinstance(error, _MISTAKES) and error.errno != errno.EINVAL
    text = str(error) if isinstance(error, RuntimeError) else ""
    return bool(_DEVICE_FAULT.search(text)) and "device-side assert" not in text


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_NO_MEMORY.search(str(error)))
