"""Defines the messages in which ranks tell the coordinator of the files that a resume needs."""

from dataclasses import field

from .base import Message, Progress


class Wrote(Message, kw_only=True):
    """Tells the coordinator that a rank has written a checkpoint.

    `path` is as all ranks spell it, and `file` is where that lies on the writer's host, unless it is a URL. Unless
    `fit` is 0, that fit of the script can be resumed from this checkpoint.
    """

    path: str
    file: str
    fit: int = 0
    step: int = 0


class Dropped(Message):
    """Tells the coordinator that the checkpoint at this path has been removed."""

    path: str


class Discard(Message):
    """Tells the coordinator that nobody will get the file under this key any more."""

    key: str


class Restart(Message, kw_only=True):
    """Carries rank 0's `record` of what a resume needs beside the model, at a boundary between two segments.

    It goes with the checkpoints that are written at this `step`, and with `progress` into a recovery file. Once the
    boundary is `complete`, it only replaces the record of those checkpoints.
    """

    step: int
    record: str
    progress: Progress = field(default_factory=dict)
    complete: bool = False


class Logging(Message):
    """Tells the coordinator where the fit's loggers write."""

    places: tuple[dict[str, str], ...]


OnFile = Wrote | Dropped | Discard | Restart | Logging
