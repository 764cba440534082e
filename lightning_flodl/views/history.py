"""Sums up the Trainer calls of a run's record. It takes the rows one by one, and its size does not grow with them."""

from collections import defaultdict, deque
from dataclasses import dataclass, replace

from ..core.errors import shortened
from ..core.options import Settings
from ..core.protocol.messages import ValidationCost
from . import slices
from .outlook import Outlook
from .record import Row
from .series import Series
from .slices import END, EPOCH, EVALUATIONS, MOST_SLICES, OTHER, START, Slice
from .validations import Validations

RECENT_PIECES = 100
# The speeds of a running fit come from about its last minute in windows, which is kept in so many parts.
LATELY_SECONDS = 60.0
LATELY_PARTS = 6
MOST_EVENTS = 100
MOST_LOSSES = 4
# How many of the last calls are kept whole, and how many as a line each.
WHOLE_CALLS = 8
LISTED_CALLS = 1000
# The most characters that are kept of an event, and of the one that says why a call ended.
EVENT_LENGTH = 300
ERROR_LENGTH = 4000
LOSS = "Training loss"
WINDOW = "Window size, in steps of the slowest rank"
REDUCE = "Reduce time, in ms"
DIVERGENCE = "Largest divergence"


@dataclass
class Member:
    """Describes one training process: its host, its device and its memory.

    `rank` is the last that the process held. The fields after `host` are known once it has told of its device.
    """

    rank: int
    host: str
    device: str = ""
    name: str = ""
    peak: int = 0
    capacity: int = 0


@dataclass(frozen=True)
class LostHost:
    """Describes a host whose last rank has died or left. `time` is None if that was in an earlier Trainer call."""

    name: str
    time: float | None
    cause: str


@dataclass(frozen=True)
class Resumed:
    """Shifts the rows of a resumed job, so that they go on from the time, window and member that its call had reached.

    A job that continues a call counts all three from nothing.
    """

    time: float
    window: int
    member: int

    def shifted(self, row: Row) -> Row:
        shifts = {"time": self.time, "deadline": self.time, "window": self.window, "member": self.member}
        moved = {key: row[key] + shift for key, shift in shifts.items() if row.get(key) is not None}
        if "members" in row:
            moved["members"] = [member + self.member for member in row["members"]]
        return row | moved


class Call:
    """Sums up one Trainer call: its ranks, where its time went, its losses and its events.

    Its `slices` cover the time up to `end` without a gap, and `recent` has the last pieces of that time. `settled` has
    a slice for all earlier cohorts and one for this one, without the start, the ending, and the time around each change
    of ranks. `lately` has the last windows of this cohort.

    `cohort` lists the members of the last window, of which some may be `gone` since. `loss` is the last training loss
    and `evaluated` has the last losses of an evaluation, each None if it was not a finite number. `validations` has
    what is known of a fit's validations in advance, if it `validates`.

    A record of a release up to 0.2.0 has no `settings`, and does not say whether the call `finished`.
    """

    def __init__(self, job: str, number: int) -> None:
        self.job = job
        self.number = number
        self.kind = ""
        self.settings: Settings | None = None
        self.overrides: list[str] = []
        self.members: dict[int, Member] = {}
        self.cohort: tuple[int, ...] = ()
        self.last: Row = {}
        self.gone: set[int] = set()
        self.lost_hosts: dict[str, LostHost] = {}
        self.loss: float | None = None
        self.has_had_loss = False
        self.evaluated: dict[str, float | None] = {}
        self.end = 0.0
        self.finished = False
        self.error = ""
        self.doing = ""
        self.validates = False
        self.validations = Validations()
        self.slices: list[Slice] = []
        self.settled = [Slice(0.0, 0.0), Slice(0.0, 0.0)]
        self.recent: deque[Slice] = deque(maxlen=RECENT_PIECES)
        self.lately: deque[Slice] = deque(maxlen=LATELY_PARTS + 1)
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.losses: defaultdict[str, Series] = defaultdict(Series)
        self.events: deque[Row] = deque(maxlen=MOST_EVENTS)
        self.all_events = 0
        self.outlook = Outlook()
        self._slice_seconds = 0.0
        self._evaluated_at = 0.0
        self._is_settled = False
        self._is_starting = True

    @property
    def is_over(self) -> bool:
        return self.finished or bool(self.error)

    @property
    def deal(self) -> str:
        """How the work is dealt as of the last window. For "auto", this is the way that it has chosen."""
        return self._deal_in(self.last)

    def _deal_in(self, window: Row) -> str:
        settings = self.settings or Settings()
        if settings.pacing.deal != "auto":
            return settings.pacing.deal
        return "equal" if settings.sync or window.get("sign") else "batches"

    @property
    def between(self) -> str:
        """What the time outside a window counts as, at this point."""
        if self.doing or self._is_starting:
            return self.doing or START
        return EPOCH if self.last.get("ends") == "epoch" else OTHER

    def recent_rate(self) -> float | None:
        """The steps per second of this cohort's last windows. It is None while the cohort has had only its first."""
        seconds = sum(part.timed_seconds for part in self.lately)
        return sum(part.timed_steps for part in self.lately) / seconds if seconds else None

    def add(self, row: Row) -> None:
        match row.get("kind"):
            case None:
                self._on_window(row)
            case "call":
                self.kind = row["call"]
                self.settings = Settings.parse(**row["settings"])
                self.overrides = row["set"]
                self._seat(row)
            case "device":
                facts = (row[key] for key in ("rank", "host", "device", "name", "peak", "capacity"))
                self.members[row["member"]] = Member(*facts)
            case "doing":
                self._pause(row["time"], self.between)
                self._evaluated_at = self.end if self.doing in EVALUATIONS else self._evaluated_at
                self.doing = row["activity"]
            case "will_validate":
                self.validates = True
                self.validations.every = row["every"]
            case "validation_cost":
                told = {key: row[key] for key in ("seconds", "timed", "batches", "is_shared")}
                self.validations.costs[row["member"]] = ValidationCost(**told)
            case "evaluated":
                for name, value in row["values"].items():
                    if name in self.losses or len(self.losses) < MOST_LOSSES:
                        self.losses[name].add(self._evaluated_at, value)
                        self.evaluated[name] = value
            case "end":
                self._pause(row["time"], END)
                self.finished = True
            case _:
                self._on_event(row)

    def resume(self, row: Row) -> "Resumed":
        """`row` opens a job that goes on with this call. The time between the two is left out."""
        self.finished = False
        self.error = ""
        self.doing = ""
        self._is_settled = False
        self._is_starting = True
        self.gone.clear()
        self.lately.clear()
        self.outlook = Outlook()
        seats = zip(row["members"], row["hosts"], strict=True)
        is_same_cohort = all(member in self.members and self.members[member].host == host for member, host in seats)
        first_member = 0 if is_same_cohort else max(self.members, default=-1) + 1
        return Resumed(self.end, self.last.get("window", 0), first_member)

    def shrink(self) -> None:
        """Keep no more than a line about the call needs."""
        self.slices = [slices.merged(self.slices)]
        self._slice_seconds = float("inf")
        for detail in (self.recent, self.lately, self.series, self.losses, self.events):
            detail.clear()

    def _seat(self, row: Row) -> None:
        self.cohort = tuple(row["members"])
        for rank, (member, host) in enumerate(zip(self.cohort, row["hosts"], strict=True)):
            self.members.setdefault(member, Member(rank, host)).rank = rank
            if member not in self.gone:
                self.lost_hosts.pop(host, None)

    def _on_window(self, row: Row) -> None:
        last = self.last
        time = row["time"]
        changed = tuple(row["members"]) != self.cohort
        begins_epoch = row["epoch"] != last.get("epoch")
        self.doing = ""
        if changed:
            self._is_settled = False
            self.settled = [slices.merged(self.settled), Slice(0.0, 0.0)]
            self.outlook.change_ranks(self.recent_rate() or 0.0)
            self.lately.clear()
        if self._is_starting or last.get("ends", True):
            starts = self._is_starting or not set(row["members"]) <= set(self.cohort)
            self._pause(time - row["seconds"], START if starts else EPOCH if begins_epoch else OTHER)
        if changed:
            self._seat(row)
        start = min(self.end, time)
        in_step = self._deal_in(row) != "batches"
        is_first = changed or self._is_starting
        piece = slices.of_window(row, start, is_first=is_first, begins_epoch=begins_epoch, in_step=in_step)
        self._take(piece)
        if not self.lately or self.lately[-1].timed_seconds >= LATELY_SECONDS / LATELY_PARTS:
            self.lately.append(Slice(piece.start, piece.start))
        self.lately[-1].add(piece)
        self.last = row
        self._is_settled = not self.error
        self._is_starting = False
        self.loss = row["loss"] if any(row["steps"]) else self.loss
        self.has_had_loss |= self.loss is not None
        epochs_ended = row["epoch"] + 1 if row.get("ends") == "epoch" else 0
        self.outlook.add_window(slices.steps_of(row), row.get("done", 0.0), epochs_ended=epochs_ended)
        self.outlook.deadline = row.get("deadline")
        self.series[LOSS].add(time, row["loss"])
        self.series[WINDOW].add(time, row["window_size"])
        self.series[REDUCE].add(time, 1000 * row["reduce_seconds"])
        self.series[DIVERGENCE].add(time, max(row["divergence"]))

    def _on_event(self, row: Row) -> None:
        ends = row["kind"] == "abort" and not self.error
        self._is_settled &= row["kind"] not in ("death", "abort")
        text = shortened(row["text"], ERROR_LENGTH if ends else EVENT_LENGTH)
        # No window follows, so the call has lasted until its last event.
        if not self.finished and (ends or self.error):
            self._pause(row["time"], self.doing or END)
            self.error = self.error or text
            self.doing = ""
        self.events.append({"time": row["time"], "kind": row["kind"], "text": text})
        self.all_events += 1
        if row.get("member") is not None:
            self.gone.add(row["member"])
        if host := row.get("lost_host"):
            # The later lines of an error can quote the user's data, and this is shown over plain HTTP.
            self.lost_hosts[host] = LostHost(host, row["time"], text.partition("\n")[0])

    def _pause(self, until: float, activity: str) -> None:
        seconds = until - self.end
        if seconds <= 1e-6:
            return
        if not self._is_starting and activity not in (START, END):
            # Around a change of ranks, a pause may hold the wait for a lost one, which the next will not have.
            usual = seconds if self._is_settled else min(seconds, self.outlook.usual_seconds(activity))
            self.outlook.add_pause(activity, usual)
        self._take(slices.of_pause(activity, self.end, until))

    def _take(self, piece: Slice) -> None:
        self.end = piece.end
        self.recent.append(piece)
        if self._is_settled and END not in piece.pauses:
            self.settled[-1].add(piece)
        slices.extend(self.slices, piece, self._slice_seconds)
        if len(self.slices) > MOST_SLICES:
            self._slice_seconds = 2 * self.end / MOST_SLICES
            self.slices = slices.coarser(self.slices, self._slice_seconds)


class History:
    """Sorts the rows of a record into its Trainer calls.

    `calls` has only the last ones, oldest first. A call's `number` also counts those that were dropped.
    If all rows are known to be `of_one_run`, a host that one call has lost is still lost in the next.
    """

    def __init__(self, *, of_one_run: bool = False) -> None:
        self._of_one_run = of_one_run
        self.calls: deque[Call] = deque()
        self._by_job: dict[str, Call] = {}
        self._resumed: dict[str, tuple[Call, Resumed]] = {}

    def add(self, row: Row) -> None:
        job = row["job"]
        if earlier := self._by_job.get(row.get("continues", "")):
            self._resumed[job] = (earlier, earlier.resume(row))
            self.calls.remove(earlier)
            self.calls.append(earlier)
        if job in self._resumed:
            call, resumed = self._resumed[job]
            call.add(resumed.shifted(row))
        else:
            (self._by_job.get(job) or self._open(job)).add(row)

    def _open(self, job: str) -> Call:
        calls = self.calls
        call = self._by_job[job] = Call(job, max((each.number for each in calls), default=0) + 1)
        if self._of_one_run and calls:
            call.lost_hosts = {name: replace(host, time=None) for name, host in calls[-1].lost_hosts.items()}
        calls.append(call)
        if len(calls) > WHOLE_CALLS:
            calls[-1 - WHOLE_CALLS].shrink()
        if len(calls) > LISTED_CALLS:
            del self._by_job[calls.popleft().job]
        return call
