"""The messages that move large files. A rank hands a file to its agent, or asks it for one."""

from .base import Handle, Message

SENDER_LOST = "its sender's host is lost"


class Put(Message, kw_only=True):
    """Leave a file with the coordinator under these keys, or the `error` that kept it from being written.

    A `copy` is of the checkpoint whose path is the key. It goes into the run folder, and a Delivery says where.
    For any other file the Delivery comes at once.
    """

    keys: tuple[str, ...]
    number: int = 0
    file: Handle | None = None
    error: str = ""
    copy: bool = False
    shutdown: bool = False
    outlasts_job: bool = False


class Get(Message):
    key: str
    copy: bool = False
    number: int = 0


class Delivery(Message):
    """For the request with that `number`. `text` is the place of a copy, or the reason why there is no `file`."""

    number: int
    file: Handle | None
    text: str


class Upload(Message):
    transfer: int
    put: Put


class Download(Message):
    transfer: int
    get: Get


class Part(Message, kw_only=True):
    transfer: int
    data: bytes
    last: bool
    error: str = ""


class Uploaded(Message):
    transfer: int
    place: str
