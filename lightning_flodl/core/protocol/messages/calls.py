"""The messages that open and end a call of `fit`, `validate`, `test` or `predict`, and those of its collectives."""

from dataclasses import field

from ...options import Settings
from .base import Message, View


class Identity(Message):
    """What a `fit` is, in words, so that a resume can tell it from the script's other fits.

    Another `kind` is another fit. The `traits` tell fits of one kind apart. So may the `hints`, but a user may also
    change those between two starts.
    """

    kind: dict[str, str] = field(default_factory=dict)
    traits: dict[str, str] = field(default_factory=dict)
    hints: dict[str, str] = field(default_factory=dict)


class Configure(Message):
    """Opens a job: one call of `fit`, `validate`, `test` or `predict`. `fit` numbers the script's fits from 1."""

    settings: Settings
    run_dir: str
    run_dir_chosen: bool = False
    fit: int = 0
    call: str = "fit"
    identity: Identity = field(default_factory=Identity)


class RunPlace(Message, kw_only=True):
    """`run` is the name that it had before any resume, and `states_dir` what `--resume` takes for it.

    The record is in `folder`. A stop's file has `mark` in its name. `fit` is the run's number for the running fit,
    which stays the same if a later start skips earlier fits. The fit `continues` if an earlier start has begun it,
    and its loggers then wrote to `loggers`.
    """

    run: str = ""
    folder: str = ""
    states_dir: str = ""
    mark: str = ""
    fit: int = 0
    is_resumed: bool = False
    continues: bool = False
    loggers: tuple[dict[str, str], ...] = ()


class Configured(Message, kw_only=True):
    """A fit goes on from `resume`, if that is given: a file on the coordinator's host, or a URL.

    Rank 0 prints the `line`, unless it is empty.
    """

    view: View
    place: RunPlace
    resume: str = ""
    line: str = ""


class Gather(Message, kw_only=True):
    """With `regroup`, the answer brings a new view; with `admit`, also the ranks that wait to join."""

    tag: str
    site: str
    data: bytes = b""
    regroup: bool = False
    admit: bool = False


class Gathered(Message):
    """`parts` lacks the members that died. `fresh` ones have just joined, and those that are `asking` will."""

    parts: dict[int, bytes]
    view: View | None = None
    fresh: tuple[int, ...] = ()
    asking: tuple[int, ...] = ()


class StoreOp(Message):
    """An operation on the key-value store behind `torch.distributed`: set, add, get or take."""

    op: str
    key: str
    value: bytes = b""


class Answer(Message):
    value: bytes | None = None


class JobDone(Message):
    pass
