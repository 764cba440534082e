"""What ranks tell the coordinator of the files that a resume needs."""

from dataclasses import field

from .base import Message, Progress


class Wrote(Message, kw_only=True):
    """`path` is as all ranks spell it, and `file` where that is on the writer's host, unless it is a URL.

    Unless `fit` is 0, that fit of the script can be resumed from this checkpoint.
    """

    path: str
    file: str
    fit: int = 0
    step: int = 0


class Dropped(Message):
    path: str


class Discard(Message):
    """Nobody will get what was put under this key any more."""

    key: str


class Restart(Message, kw_only=True):
    """Rank 0's `record` of what a resume needs beside the model, at a boundary between two segments.

    It goes with the checkpoints that are written at this `step`, and with `progress` into a recovery file. Once the
    boundary is `complete`, it only replaces the record of those checkpoints.
    """

    step: int
    record: str
    progress: Progress = field(default_factory=dict)
    complete: bool = False


class Logging(Message):
    """Where the fit's loggers write."""

    places: tuple[dict[str, str], ...]


OnFile = Wrote | Dropped | Discard | Restart | Logging
