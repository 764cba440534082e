"""Writes and reads the recovery file: the last average and its ledger, saved without torch when no rank can save."""

import json
import os
import struct
from contextlib import suppress
from dataclasses import asdict
from typing import BinaryIO

import numpy as np

from ..core.averaging.layout import Layout, Region, TensorSpec
from ..core.protocol.messages import Progress
from ..core.version import RECOVERY_FORMAT, check_format
from .files import atomic

_MAGIC = b"flodl-recovery\n\0"
_SIZE = struct.Struct("<Q")


def write(path: str | os.PathLike[str], layout: Layout, progress: Progress, average: np.ndarray) -> None:
    header = json.dumps({"version": RECOVERY_FORMAT, "layout": asdict(layout), "progress": progress}).encode()
    with atomic(path) as file:
        file.write(_MAGIC + _SIZE.pack(len(header)) + header)
        file.write(average[: layout.nbytes].data)


def is_recovery(file: BinaryIO) -> bool:
    found = file.read(len(_MAGIC)) == _MAGIC
    file.seek(0)
    return found


def is_complete(file: BinaryIO) -> bool:
    with suppress(ValueError, LookupError):
        return bool(_header(file, "")["layout"]["nbytes"] == -file.tell() + file.seek(0, os.SEEK_END))
    return False


def _damaged(name: str) -> ValueError:
    return ValueError(f"The recovery file {name} is truncated or damaged. Resume from an earlier checkpoint.")


def _header(file: BinaryIO, name: str) -> Progress:
    length = file.seek(0, os.SEEK_END)
    try:
        file.seek(len(_MAGIC))
        (size,) = _SIZE.unpack(file.read(_SIZE.size))
        header: Progress = json.loads(file.read(min(size, length)))
    except (struct.error, ValueError) as error:
        raise _damaged(name) from error
    return header


def read(file: BinaryIO, name: str) -> tuple[Layout, Progress, np.ndarray]:
    header = _header(file, name)
    check_format(header.get("version"), RECOVERY_FORMAT, f"The recovery file {name}")
    average = np.frombuffer(bytearray(file.read()), np.uint8)
    stored = header["layout"]
    tensors = tuple(TensorSpec(**{**spec, "shape": tuple(spec["shape"])}) for spec in stored["tensors"])
    regions = tuple(Region(**region) for region in stored["regions"])
    layout = Layout(tensors, tuple(stored["offsets"]), regions, stored["model_bytes"], stored["nbytes"])
    if len(average) != layout.nbytes:
        raise _damaged(name)
    return layout, header["progress"], average
