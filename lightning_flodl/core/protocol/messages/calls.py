"""The messages that open and end a call of `fit`, `validate`, `test` or `predict`, and those of its collectives."""

from dataclasses import field

from ...options import Settings
from .base import Message, View


class Identity(Message):
    """Describes a `fit` in words, so that a resume can tell it from the script's other fits.

    Fits that differ in `kind` are never the same. The `traits` tell fits of one kind apart. So may the `hints`, but a
    user may also change those between two starts.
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
    """Tells the ranks which run and which fit they are in, and where the run keeps its files.

    `run` is the name that the run had before any resume, and `states_dir` what `--resume` takes for it. The record is
    in `folder`. A stop's file has `mark` in its name.

    `fit` is the run's number for the running fit, which stays the same if a later start skips earlier fits. The fit
    `continues` if an earlier start has begun it, and its loggers then wrote to `loggers`.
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
    """Answers Configure: the job is open, with this cohort and in this place.

    A fit goes on from `resume`, if that is given: a file on the coordinator's host, or a URL. Rank 0 prints the `line`,
    unless it is empty.
    """

    view: View
    place: RunPlace
    resume: str = ""
    line: str = ""


class Gather(Message, kw_only=True):
    """Brings a rank's `data` to a collective call, which ends when every living rank has sent one with this `tag`.

    With `regroup`, the answer brings a new view; with `admit`, also the ranks that wait to join. With `may_stop`, a
    stop can take effect here with nothing to repeat.
    """

    tag: str
    site: str
    data: bytes = b""
    regroup: bool = False
    admit: bool = False
    may_stop: bool = False


class Gathered(Message):
    """Answers Gather with every rank's data.

    `parts` lacks the members that died. `fresh` members have just joined, and those that are `asking` are about to.
    """

    parts: dict[int, bytes]
    view: View | None = None
    fresh: tuple[int, ...] = ()
    asking: tuple[int, ...] = ()


class StoreOp(Message):
    """Asks for an operation on the key-value store behind `torch.distributed`: set, add, get or take."""

    op: str
    key: str
    value: bytes = b""


class Answer(Message):
    """Carries the coordinator's reply to one rank's StoreOp or SumUp."""

    value: bytes | None = None


class JobDone(Message):
    """Says that a rank has finished its Trainer call."""
