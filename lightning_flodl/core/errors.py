"""The errors that users meet."""

STREAM_FIX = (
    "A stream that is made of `Shards` can be taken over by any rank. To go on although samples are skipped or "
    "repeated, pass Resilience(allow_data_loss=True)."
)


class RunAborted(RuntimeError):
    """The run could not go on, or was asked to stop.

    `reason` is one word, as in the checkpoint's metadata. `checkpoint` is the file to resume from, if one was written.
    """

    def __init__(self, message: str, reason: str = "", checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.reason, self.checkpoint = reason, checkpoint


class CannotGoOn(Exception):
    """Tells the coordinator to shut the run down. `reason` becomes RunAborted's."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class UsageError(ValueError):
    """Bad input to a command. The CLI prints it without a traceback."""
