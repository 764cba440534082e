"""The errors that users meet."""

from __future__ import annotations


class RunAborted(RuntimeError):
    """The run could not go on, or was asked to stop.

    `reason` is one word, as in the checkpoint's metadata. `checkpoint` is the file to resume from, if one was written.
    """

    def __init__(self, message: str, reason: str = "", checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.checkpoint = checkpoint


class UsageError(ValueError):
    """Bad input to a command. The CLI prints it without a traceback."""
