"""Runs one call of `train`: its epochs, its spans, and the segments of the engine that each span is made of."""

import copy
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial

from ..core.protocol import messages
from ..core.protocol.messages import Struct
from ..engine.fit.epoch import Epoch
from ..engine.lifecycle.handover import Handover
from ..engine.lifecycle.journal import Journal
from ..engine.loaders import account
from ..engine.model import followers
from ..engine.model.model import CohortModel
from ..engine.progress import Extent, FitState, Progress
from . import checkpoints, decisions
from .data import TrainingData
from .objects import Objects
from .position import Mark, Position, Request
from .schedulers import Reading, warn_if_too_long
from .span import Span
from .stepping import LoopClock, Stepping

UNFINISHED = (
    "A span was left unfinished, so the ranks do not hold one model. Let `for batch in span` run to its end. To end "
    "the training early, call cohort.stop() in that loop, or break out of the loop over the spans after it."
)
_EMPTY = "Epoch {} has no batch. Check the data, and `drop_last` with the batch size and the number of ranks."


class SegmentNote(Struct):
    """Says whether a rank wants to end the training, and where its schedulers stand if it has taken a step."""

    wants_stop: bool
    schedulers: list[Reading] | None


@dataclass
class Parts:
    """Holds what all calls of `train` in one block work with.

    `held` marks the end of the last span, for as long as the script's code after it has not become part of an average.
    `after_meeting` is called once the ranks have met after that code, with the members that are alive.
    `fall_back` prepares the save of a stop, from the first span on.
    """

    objects: Objects
    model: CohortModel
    state: FitState
    handover: Handover
    journal: Journal
    after_meeting: Callable[[tuple[int, ...]], None]
    fall_back: Callable[[], None]
    held: Mark | None = None


class Training:
    """Yields the spans of one call of `train`, from the `position` on.

    `progress` is that of the latest epoch. A span `is_open` from when it is yielded, and `is_running` from its first
    batch, until its last batch is done. The script `has_left` if it has broken out of the spans.
    """

    _epoch: Epoch
    _clock: LoopClock
    _count_samples: Callable[[], messages.Account]

    def __init__(
        self, parts: Parts, data: TrainingData, stepping: Stepping, request: Request, position: Position
    ) -> None:
        self.request = request
        self.position = position
        self.data = data
        self.stepping = stepping
        self.progress: Progress | None = None
        self.extent = Extent(0, 0, 0, dealt=False)
        self.is_open = False
        self.is_running = False
        self.has_left = False
        self.is_over = False
        # Ends a join, once the script has come to the span's batches.
        self.joining: ExitStack | None = None
        # The small state from before the script's code at a span's start, if that code has had its effects already.
        self._before_start: Mark | None = None
        self._is_epoch_open = False
        self._parts = parts
        self._cohort = parts.model.reducer.cohort
        self._closing = ExitStack()
        stepping.recovery = lambda: checkpoints.for_recovery(self.mark(), parts.model)
        stepping.listeners.append(lambda report: parts.journal.update(at_once=report.window <= 2))

    @property
    def epoch(self) -> int:
        return self._clock.progress.epoch

    @property
    def ends_epoch(self) -> bool:
        reaches_end = self.extent.dealt and self.position.stop >= self.extent.ticks
        return self._clock.progress.finished or reaches_end

    @property
    def ends_step(self) -> bool:
        return self.stepping.ends_step

    def loss_weight(self) -> float:
        self.stepping.has_read_weight = True
        return self.stepping.loss_weight

    @property
    def repeats_start(self) -> bool:
        """Whether the script's code at this span's start runs a second time, for a resume or for a join."""
        return self._before_start is not None

    def mark(self) -> Mark:
        return Mark(replace(self.position), copy.copy(self._clock.progress), self._parts.objects.rest())

    def take_up(self, progress: Progress, extent: Extent) -> None:
        """Go on in an epoch that the data have been opened for."""
        parts = self._parts
        self.progress = parts.state.progress = progress
        self.extent = extent
        share = partial(self.position.share_done, self.request, progress, extent)
        self._clock = LoopClock(progress, extent, self.data.dealing, parts.objects, share)
        self._epoch = Epoch(parts.model, self.data.source, self._clock, self.stepping)
        self._count_samples = account.counter(self.data.source, progress, self._cohort)
        self._is_epoch_open = not progress.finished

    def spans(self, convert: Callable[[object], object]) -> Generator[Span, None, None]:
        """`convert` is applied to each batch."""
        try:
            while self._open_span():
                batches = self._closing.enter_context(closing(self._batches()))
                yield Span(self, map(convert, batches))
                if self.is_open:
                    raise RuntimeError(UNFINISHED)
                self._meet_after_span(leaves=False)
        except GeneratorExit:  # An exception looks the same from here, so the other ranks are not told yet.
            self.has_left = True
            raise
        self._end()

    def leave(self) -> None:
        """Tell the other ranks that this one has broken out of the spans, and end the training."""
        self.has_left = False
        if self.is_running:
            raise RuntimeError(UNFINISHED)
        if self.is_open:
            self._meet_before_batches(leaves=True)
            self.is_open = False
        else:
            self._meet_after_span(leaves=True)
        self._end()

    def close(self) -> None:
        self._closing.close()

    def fall_back(self) -> Mark:
        """Return to the last average, inside a span."""
        self._epoch.fall_back()
        return self.mark()

    def _open_span(self) -> bool:
        position = self.position
        if position.is_over:
            if position.is_last or position.is_at_limit(self.request, self.progress):
                return False
            if self.progress is None or self.progress.finished:
                self._open_epoch()
            position.is_over = False
            position.stop = position.next_stop(self.request, self._clock.progress, self.extent)
        else:
            self._epoch.finish_if_complete()
            if self.joining is None and not position.has_ended(self._clock.progress):
                position.stop = position.next_stop(self.request, self._clock.progress, self.extent)
            self._before_start = self.mark()
        if self.joining is None:
            self._parts.handover.remember_anew()
        self.is_open = True
        return True

    def _open_epoch(self) -> None:
        state = self._parts.state
        progress = Progress(**vars(state.basis), accumulate=self.request.accumulate, sign=self.data.dealing.sign)
        if (earlier := state.progress) is not None:
            progress.epoch = earlier.epoch + 1
            progress.first_step = progress.first_logged = earlier.step
            progress.window = earlier.window
            progress.costs = earlier.costs
        is_first = self.progress is None
        self.take_up(progress, self.data.open(progress, resumed=False))
        if not self.extent.ticks:
            raise ValueError(_EMPTY.format(progress.epoch))
        if is_first and self.position.call == 1:
            account.announce(self.data.source, self.data.dealing, self._cohort, self._parts.model.settings)
        if is_first and self._cohort.leads:
            epochs = self.request.epochs
            warn_if_too_long(self._parts.objects.schedulers, epochs * self.extent.steps, epochs * self.extent.ticks)

    def _batches(self) -> Generator[object, None, None]:
        parts = self._parts
        progress = self._clock.progress
        is_admitted = self.joining is not None
        self.is_running = True
        self._begin_span()
        while is_admitted or not self.position.has_ended(progress):
            if not is_admitted:
                parts.handover.admit(progress, self.extent)
            is_admitted = False
            steps_before = self._epoch.windows.steps
            self._epoch.plan_segment(self.position.stop)
            yield from self.stepping.batches(self._epoch, self.data.source, self._clock)
            self._end_segment(has_stepped=self._epoch.windows.steps > steps_before)
        self._end_span()

    def _begin_span(self) -> None:
        """Give all ranks one model, with whatever the script's code has done to it since the last span."""
        parts = self._parts
        model = parts.model
        if self._before_start is not None:
            model.reducer.load()
            parts.objects.load_rest(self._before_start.rest, parts.objects.moments())
            self._before_start = None
        if self.joining is not None:
            joining = self.joining
            self.joining = None
            joining.close()
        else:
            self._cohort.remembering = False
            self._meet_before_batches(leaves=False)
            seeds = model.seeds
            model.unify_trained()
            if model.seeds != seeds and self._cohort.leads and not model.settings.nccl:
                step = self._clock.global_step
                recovery = self.stepping.recovery() | {"global_step": step}
                self._cohort.link.send(messages.Restart(step=step, record="", progress=recovery))
        parts.held = None
        parts.state.fall_back = parts.fall_back

    def _meet_before_batches(self, *, leaves: bool) -> None:
        cohort = self._cohort
        objects = self._parts.objects
        held = self._parts.held
        own = decisions.take(objects, held.rest["dicts"] if held else ()) if cohort.leads and cohort.size > 1 else None
        notes = cohort.exchange("the start of a span", (leaves, own), regroup=True).values()
        if any(theirs != leaves for theirs, _ in notes):
            raise RuntimeError(f"{UNFINISHED} Only some of the ranks have left this one, before its batches.")
        for _, decided in notes if own is None else ():
            if decided is not None:
                decisions.adopt(objects, decided)

    def _end_segment(self, *, has_stepped: bool) -> None:
        schedules = self._parts.objects.schedules
        own = SegmentNote(self.stepping.wants_stop, [each.reading() for each in schedules] if has_stepped else None)
        notes = self._epoch.meet(own).values()
        readings = [note.schedulers for note in notes if note.schedulers is not None]
        for number, schedule in enumerate(schedules):
            schedule.settle([each[number] for each in readings], self._clock.global_step)
        self._epoch.close_segment()
        if any(note.wants_stop for note in notes):
            self.position.is_last = True
            self.position.stop = self._clock.progress.tick

    def _end_span(self) -> None:
        parts = self._parts
        progress = self._clock.progress
        if progress.finished and not progress.ledger.done:
            raise ValueError(_EMPTY.format(progress.epoch))
        if (others := parts.objects.followers()) and self._cohort.size > 1 and not parts.model.settings.sync:
            followers.share(others, parts.model)
        parts.held = self.mark()
        if progress.finished:
            self._close_epoch()
        self.is_open = False
        self.is_running = False
        self._closing.enter_context(parts.journal.doing("validation"))

    def _meet_after_span(self, *, leaves: bool) -> None:
        votes = self._cohort.exchange("the wishes to stop", leaves or self.stepping.wants_stop, regroup=True)
        self._closing.close()
        self._parts.after_meeting(tuple(votes))
        self.position.is_over = True
        self.position.is_last |= any(votes.values())
        if (held := self._parts.held) is not None:
            held.position.is_last = self.position.is_last

    def _close_epoch(self) -> None:
        self.data.source.end_epoch()
        if self._is_epoch_open and self._cohort.leads:
            self._cohort.link.send(self._count_samples())
        self._is_epoch_open = False

    def _end(self) -> None:
        self.is_over = True
        self._cohort.remembering = False
        self._close_epoch()
        self.stepping.end()
        self._cohort.meet("at the end of train()", regroup=True, may_stop=True)
