"""The messages that move large files. A rank hands a file to its agent, or asks it for one."""

from .base import Handle, Message

SENDER_LOST = "its sender's host is lost"


class Put(Message, kw_only=True):
    """Asks a rank's agent to leave a file with the coordinator under these `keys`.

    In place of the file, it may carry the `error` that kept it from being written. A `copy` is of the checkpoint whose
    path is the key. It goes into the run folder, and a Delivery says where. For any other file the Delivery comes at
    once.
    """

    keys: tuple[str, ...]
    number: int = 0
    file: Handle | None = None
    error: str = ""
    copy: bool = False
    shutdown: bool = False
    outlasts_job: bool = False


class Get(Message):
    """Asks a rank's agent to fetch the file under this `key`, or with `copy` the checkpoint that has this path."""

    key: str
    copy: bool = False
    number: int = 0


class Delivery(Message):
    """Answers a rank's Put or Get with that `number`.

    `text` is the place of a copy, or the reason why there is no `file`.
    """

    number: int
    file: Handle | None
    text: str


class Upload(Message):
    """Tells the coordinator that an agent begins to send the file of a Put, in Parts."""

    transfer: int
    put: Put


class Download(Message):
    """Asks the coordinator to send an agent the file of a Get, in Parts."""

    transfer: int
    get: Get


class Part(Message, kw_only=True):
    """Carries one piece of a file between an agent and the coordinator, or the `error` that ends the transfer."""

    transfer: int
    data: bytes
    last: bool
    error: str = ""


class Uploaded(Message):
    """Answers an Upload. For a copy of a checkpoint, `place` says where the coordinator has put it."""

    transfer: int
    place: str
