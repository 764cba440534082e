"""Lists the messages that a rank, an agent or the coordinator accepts in each of its states.

Any other is logged, as a warning unless it may simply have come late.
"""

import logging
from typing import Generic, TypeGuard, TypeVar, get_args

from . import messages as m

log = logging.getLogger("lightning_flodl.protocol")
_M = TypeVar("_M", bound=m.Message)


class State(Generic[_M]):
    """Holds the types of message that one state accepts, and logs any other. `late` ones are logged at debug level."""

    def __init__(self, name: str, *accepted: type[_M], late: tuple[type[m.Message], ...] = ()) -> None:
        self._name = name
        self._accepted = accepted
        self._late = late

    def accepts(self, message: m.Struct) -> TypeGuard[_M]:
        if isinstance(message, self._accepted):
            return True
        self.ignore(message)
        return False

    def ignore(self, message: m.Struct) -> None:
        level = logging.DEBUG if isinstance(message, self._late) else logging.WARNING
        log.log(level, "%s did not expect %s, and ignores it", self._name, type(message).__name__)


# A rank. In every state it also accepts Close, MetricBackup and Abort.
CONFIGURING = State("a rank that opens a Trainer call", m.Configured)
MEETING = State("a rank in a collective", m.Gathered)
ASKING = State("a rank that asks the coordinator", m.Answer)
CARRYING = State("a rank that waits for a transfer", m.Delivery)
BEGINNING = State("a rank that begins a segment", m.Plan)
STEPPING = State[m.Message]("a rank that steps")
AVERAGING = State("a rank that has handed in its snapshot", m.Commit)
REDUCING = State[m.Commit | m.Reduce]("a rank that reduces", m.Commit, m.Reduce)
IN_GROUP = State("a rank in its process group", m.Reduce)
FORMING_GROUP = State[m.Answer | m.Reduce]("a rank that forms its process group", m.Answer, m.Reduce)
FAILED = State[m.Message]("a rank that has failed", late=(m.Message,))
HALTED = State[m.Save | m.Released]("a rank that has halted", m.Save, m.Released, late=(m.Answer, m.Delivery))

# Anything about a run, a host, a member, a window or a round that is over.
PAST = State[m.Message]("what it concerns is over, so its receiver", late=(m.Message,))

# An agent. What a seated rank sends is for the coordinator to judge, except Share, Put, Get and Bye.
_DATA = (m.Chunk, m.Part, m.Uploaded)
AGENT = State[m.Message]("an agent", *_DATA, m.Reduce, m.Commit, m.ToRanks, m.Beat, m.Seat, m.Evict, m.Finish)
UNSEATED_RANK = State("an agent, from a rank without a seat,", m.Attach, late=(m.Message,))

# The coordinator, by the state of the sender.
_HOST = (m.FromRanks, m.Beat, m.Exited, m.Fail, m.Leave)
_ROUND = (m.Staged, m.Spoiled, m.Vacancy)
_LOST_HOST = (*_HOST, *_ROUND, m.Chunk, m.Part, m.Upload, m.Download, m.Hello, m.DataHello, m.Holds)
_JOINER = (m.StoreOp, m.Wrote, m.Dropped, m.Discard, m.Describe, m.Fail, m.Leave)
_MEMBER = (*_JOINER, m.Stop, m.JobDone, m.Account, *get_args(m.ForRecord), m.Restart, m.Logging)
_JOB = (m.Report, m.Staged, m.Broken, m.Gather, m.Seed, m.Pool, m.Begin, m.Configure, m.SumUp)
NEWCOMER = State[m.Message]("the coordinator, from no host,", m.Hello, m.DataHello, m.Control, late=_LOST_HOST)
HOST = State[m.Message]("the coordinator", *_HOST, *_ROUND)
HALTING_HOST = State[m.Message]("the coordinator, in a shutdown,", *_HOST, late=_ROUND)
JOINING_MEMBER = State[m.Message]("the coordinator, from a joining rank,", *_JOINER, m.Prepared, late=(m.Stop,))
STARTING_MEMBER = State[m.Message]("the coordinator, before the first job,", *_MEMBER, m.Gather, m.Configure)
WORKING_MEMBER = State[m.Message]("the coordinator, in a job,", *_JOB, *_MEMBER)
HALTING_MEMBER = State[m.Message]("the coordinator, in a shutdown,", *_MEMBER, m.Halted, m.Saved, late=_JOB)
RELEASED_MEMBER = State[m.Message]("the coordinator, after a save,", *_MEMBER, m.Halted, m.Configure, late=_JOB)
