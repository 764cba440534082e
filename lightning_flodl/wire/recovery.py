"""The recovery file: an average and its ledger, written without torch when no rank is left to save."""

import json
import os
import struct
from dataclasses import asdict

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


def is_recovery(path: str | os.PathLike[str]) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def read(path: str | os.PathLike[str]) -> tuple[Layout, Progress, np.ndarray]:
    damaged = f"The recovery file {path} is truncated or damaged. Resume from an earlier checkpoint."
    with open(path, "rb") as file:
        try:
            (size,) = _SIZE.unpack(file.read(len(_MAGIC) + _SIZE.size)[len(_MAGIC) :])
            header = json.loads(file.read(min(size, os.fstat(file.fileno()).st_size)))
        except (struct.error, ValueError) as error:
            raise ValueError(damaged) from error
        check_format(header.get("version"), RECOVERY_FORMAT, f"The recovery file {path}")
        average = np.fromfile(file, np.uint8)
    stored = header["layout"]
    tensors = tuple(TensorSpec(**{**spec, "shape": tuple(spec["shape"])}) for spec in stored["tensors"])
    regions = tuple(Region(**region) for region in stored["regions"])
    layout = Layout(tensors, tuple(stored["offsets"]), regions, stored["model_bytes"], stored["nbytes"])
    if len(average) != layout.nbytes:
        raise ValueError(damaged)
    return layout, header["progress"], average
