"""Turns the cohort's progress into `global_step`, scheduler steps and the steps that loggers see."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ...core.protocol.messages import Counting, Ticks
from ...core.training.round_steps import Scale
from ...core.training.window import Step
from ...engine.fit.clock import Clock
from ...engine.fit.manner import CatchUp
from ...engine.progress import Extent, Progress
from .clockwork import ClockReading, Clockwork
from .hand_counts import OPTIMIZERS
from .manual import agreed_habit

# A rank that is at most so many steps behind when a sign shows makes them up, so that the script's own counters agree.
MOST_CATCH_UP = 100


class TrainerClock(Clock):
    """Moves Lightning's counters and the schedulers through one epoch, as the cohort's ticks go by.

    In a segment the clock `is_exact` if this rank takes every tick. Otherwise the hooks see the `dial`. The next stop
    comes when `global_step` reaches `step_ceiling`, unless something else comes first. The rank has run `own_batches`
    in the epoch.
    """

    def __init__(self, work: Clockwork, progress: Progress, extent: Extent) -> None:
        super().__init__(progress, extent, work.dealing)
        loop = self.loop = work.loop
        self.callbacks = loop.callbacks
        self.dial = work.dial
        self.hand = work.hand
        self.manual = work.manual
        self.step_ceiling = math.inf
        self.own_batches = 0
        self.has_own_batches = not extent.dealt and (extent.batches == math.inf or not loop.is_limited)
        self._signs = work.signs
        self._earlier_ticks = work.ticks_before(progress)
        self._stop = math.inf
        self._in_segment = False
        self._in_step = False
        self._has_stepped = False
        self._shown_step = 0
        self._shown_before = 0
        self._stepped_to = progress.tick
        self._step = Step(0, 0, 0)
        self._has_moved = False
        self._is_awaited = False
        self._averagers = loop.callbacks.averagers
        self._logged = progress.logged_step
        loop.callbacks.batches = self.batches
        self.hand.begin_epoch(progress, extent, work.schedulers.all())
        self.dial.begin_epoch(progress, extent, self.global_step)
        self._signs.begin_epoch()
        if self.manual is not None:
            self.manual.begin_epoch()
        self.loop.global_step = self.global_step

    @property
    def global_step(self) -> int:
        progress = self.progress
        return progress.first_step + (progress.tick if self.manual is None else sum(progress.counts[:1]))

    @property
    def shown(self) -> int:
        """The tick that this rank's hooks see."""
        return self.progress.tick if self.is_exact else self.dial.shown

    @property
    def accumulation(self) -> int:
        """The batches over which the script accumulates by hand, if a window must not end among them."""
        return 1 if self.manual is None or self.is_exact else self.manual.accumulation

    @property
    def is_at_ceiling(self) -> bool:
        """Whether optimizers stepped by hand have reached `step_ceiling`, which may be before the planned tick."""
        if self.manual is None or self.accumulation > 1:
            return False
        return (self.global_step if self.is_exact else self._shown_step) >= self.step_ceiling

    @property
    def can_pause(self) -> bool:
        return not self.own_batches % self.accumulation

    @property
    def wants_pause(self) -> bool:
        has_new_rate = self.manual is not None and self.manual.has_changed and not self.is_exact
        is_mistimed = self.is_at_ceiling or (has_new_rate and self.step_ceiling < math.inf)
        # Without a step first, a rank whose estimate is too high could end one segment after another.
        return self.dealing.has_news or (is_mistimed and self._has_stepped and self.shown < self._stop)

    def batches(self) -> int:
        """The batches that a rank has run by now under DDP."""
        return int(min(self.progress.tick * self.progress.accumulate, self.extent.batches))

    def steps_per_tick(self) -> float | None:
        """How far `global_step` moves in a tick. Under manual optimization that is None until steps have shown it."""
        return 1.0 if self.manual is None else self.progress.rate or None

    def ticks(self, stop: float) -> Ticks:
        counted = self.is_exact and self.manual is not None
        return replace(super().ticks(stop), steps_per_tick=self.steps_per_tick() or 1.0, counted=counted)

    def counting(self) -> Counting:
        return Counting(
            shown=self.shown,
            marks=() if self.is_exact else self.dial.marks_ahead(),
            accumulation=self.accumulation,
            begun=self.own_batches % self.accumulation,
            asks_for_last=self.loop.is_last_batch_read,
            sign=self.dealing.binding_sign,
        )

    def share_of_fit(self, tick: float) -> float:
        """How much of the whole `fit` is done at this tick, as far as `max_steps` and `max_epochs` tell."""
        trainer = self.loop.trainer
        progress = self.progress
        tick = tick if math.isfinite(tick) else progress.tick
        shares = [0.0]
        if trainer.max_steps > 0:
            to_come = (tick - progress.tick) * (self.steps_per_tick() or 1.0)
            shares.append((self.global_step + to_come) / trainer.max_steps)
        if trainer.max_epochs and trainer.max_epochs > 0:
            shares.append((progress.epoch + tick / max(1, self.extent.ticks)) / trainer.max_epochs)
        return min(1.0, max(shares))

    # A segment.

    def begin_segment(self, stop: float, *, is_exact: bool) -> None:
        if self.is_exact:
            self.dial.shown = self.progress.tick
        self._in_segment = True
        self._has_stepped = False
        self._stop = stop
        super().begin_segment(stop, is_exact=is_exact)
        self.hand.is_exact = is_exact
        self._scale_dial()
        self.dial.begin_segment(stop)
        self._show()

    def end_segment(self) -> None:
        self._in_segment = False
        self._in_step = False
        self._show()

    def set_grain(self, grain: int) -> None:
        self.dial.set_grain(grain)

    def hand_in(self) -> tuple[int, ...]:
        return self.hand.hand_in()

    def fit_counts_to_tick(self) -> None:
        self.hand.fit_to(self.progress)

    def reading(self) -> ClockReading:
        estimate = self.hand.own_estimate(finished=self.progress.tick >= self.extent.ticks)
        habit = None if self.manual is None else self.manual.habit()
        run = self._signs.rates.run
        own_count = sum(run) if run else self.loop.steps_taken - self._earlier_ticks
        return ClockReading(
            estimate=estimate,
            habit=habit,
            stepped_to=self._stepped_to,
            shown=self.shown,
            sign=self.dealing.seen,
            has_own_count=self.dealing.has_own_count,
            own_count=own_count,
            wishes_equal=self.dealing.wishes_equal,
        )

    def settle(self, readings: Sequence[ClockReading]) -> None:
        """Give all ranks one count of what the script has stepped by hand."""
        progress = self.progress
        is_level = self.is_exact or self.progress.tick >= self._stop
        most_steps = math.inf
        if habits := [each.habit for each in readings if each.habit is not None]:
            # An estimate must not jump over a checkpoint's step.
            if not (self.is_exact or (is_level and progress.rate.is_integer())):
                most_steps = self.step_ceiling - progress.first_step
            habit = agreed_habit(habits)
            progress.rate = float(habit.rate or progress.rate)
            progress.hand_accumulation = habit.accumulation
        self.hand.settle([each.estimate for each in readings], most_steps=most_steps, is_level=is_level)
        self._show()

    def catch_up_after_sign(self, own: ClockReading, readings: Sequence[ClockReading]) -> CatchUp | None:
        """How the ranks get in step, now that a sign has shown. None if they are in step already."""
        progress = self.progress
        counts = [each.own_count for each in readings]
        makes_up = any(each.has_own_count for each in readings) and 0 < max(counts) - min(counts) <= MOST_CATCH_UP
        if not makes_up and {each.stepped_to * progress.nominal for each in readings} == {progress.ledger.done}:
            self._drop_estimate(readings[0].stepped_to)
            return None
        tick = max(progress.tick, *(each.shown for each in readings)) + 1
        level = max(tick, max(counts) + 1)
        return CatchUp(level, level - own.own_count) if makes_up else CatchUp(tick, None)

    def _drop_estimate(self, tick: int) -> None:
        """Set the clock to the tick to which every rank's last step has led, in the place of its estimate.

        That is safe because no hook has seen how far the clock was thought to be.
        """
        self.progress.tick = tick
        self.hand.settle([self.hand.own_estimate(finished=False)], most_steps=math.inf, is_level=True)
        self._show()

    # A step.

    def begin_step(self, step: Step, *, is_first: bool) -> bool:
        """Returns whether the step is logged: it is if it crosses a multiple of the interval."""
        self._in_step = True
        self._has_stepped = True
        self._step = step
        self._has_moved = False
        self._is_awaited = is_first or self._is_at_awaited_tick()
        self._shown_before = self.shown
        self._count_steps()
        self.hand.begin_step(step.tick)
        if self._looks_for_signs:
            self._signs.begin_step()
        loop = self.loop
        first = self.progress.first_logged
        every = self.loop.trainer.log_every_n_steps
        # A step that makes up for another rank's may come when the clock is at the stop. It repeats the last tick.
        begun = int(min(self.shown, self._stop - 1))
        reached = step.tick if self.is_exact or step.tick == self._stop else begun + 1
        mark = (first + reached) // every * every if every else 0
        loop.log_now = mark > self._logged
        self._logged = max(self._logged, mark)
        loop.logged = max(loop.logged, mark - 1 if loop.log_now else first + begun)
        return loop.log_now

    def optimizer_stepped(self, steps: int) -> None:
        """Move `global_step` within a step, as manual optimization does. The optimizers have taken `steps` in it."""
        if self.is_exact or not self.hand.rhythms[OPTIMIZERS].is_regular:
            return
        self._move_dial()
        scale = self.dial.scale
        before = scale.step_at(self._shown_before)
        after = scale.step_at(self.dial.shown)
        if after > before or not scale.rate:
            self._show_step(before + steps if steps < scale.rate else after + steps - int(scale.rate))

    def stepped(self, optimizer_steps: int, batches: int) -> None:
        """Move the clock right after the optimizer's step on so many `batches`.

        `optimizer_steps` counts the steps that the script has made by hand.
        """
        step = self._step
        is_last = step.tick >= self.extent.ticks
        if self._looks_for_signs:
            # Within a repeated step `batch_idx` does not go back, so a rate that is computed from it may differ.
            by_batch_idx = self.progress.accumulate > 1 and self.dial.batches.is_computed_with
            self._signs.rates.stepped(may_differ=is_last or by_batch_idx)
        if not self.is_exact:
            self._move_dial()
        self._is_awaited |= is_last or self._is_at_awaited_tick()
        self.hand.stepped(optimizer_steps, batches, self._own_tick, is_awaited=self._is_awaited)
        if self.manual is not None:
            self.manual.stepped(optimizer_steps, self.dial.batches, is_last=is_last)
            self._scale_dial()

    def before_batch_end(self) -> None:
        """Update the counters for `on_train_batch_end`. The clock has moved, and in lockstep the average has come."""
        self._count_steps()
        if self._looks_for_signs:
            self._signs.rates.clock_moved()

    def end_step(self) -> None:
        self._in_step = False
        if self._looks_for_signs:
            self._signs.rates.end_step(is_awaited=self._is_awaited)
        self.hand.end_step(self._own_tick, is_awaited=self._is_awaited)
        self.hand.follow(self.dial.shown)
        if self._looks_for_signs:
            self._signs.end_step(self.hand.rhythms, self.manual)
        self._stepped_to = self.shown

    def averaged(self, tick: int) -> None:
        self.hand.committed(tick)
        if not (self.is_exact or self.dealing.has_news):
            self.dial.catch_up(tick)
        self._show()

    def advance(self, tick: int) -> None:
        """Move forward, never back, taking along all that follows the clock step by step."""
        progress = self.progress
        progress.tick = max(progress.tick, min(tick, progress.scheduled))
        while progress.tick < tick:
            progress.tick = progress.scheduled = progress.tick + 1
            self.loop.global_step = self.global_step
            if self.manual is None:
                with self.hand.letting_through():
                    self.loop.step_schedulers("step", self.batches())
            if self._averagers:
                self.callbacks.end_batch(self._averagers, self.loop.outputs)
        self._show()

    def go_back(self, tick: int) -> None:
        """Set an exact clock back to this tick, because the steps after it will be taken again.

        The schedulers do not go back: they wait until the clock has caught up with them.
        """
        super().go_back(tick)
        self.hand.take_back(tick)

    def finish_epoch(self) -> None:
        super().finish_epoch()
        self.loop.global_step = self.global_step
        self.loop.step_schedulers("epoch", self.batches())

    def present(self, *, in_batch_end: bool = False, closing: bool = False) -> None:
        """Write the clock into Lightning's counters, which checkpoints store.

        The loggers' step lags by one tick, unless the epoch is `closing`.
        """
        progress = self.progress
        batches = self.batches()
        logged = progress.first_logged + (progress.tick if closing else max(0, progress.tick - 1))
        total = progress.first_batch + batches
        self.loop.set_batches(batches, total, last=progress.finished, in_batch_end=in_batch_end)
        self.loop.set_steps(self.global_step - progress.first_step, self.global_step)
        self.loop.logged = max(logged, self.loop.logged)

    @property
    def _looks_for_signs(self) -> bool:
        return not self.is_exact and self.dealing.heeds_signs

    @property
    def _own_tick(self) -> int:
        """The tick to which the running step brings this rank."""
        return self._step.tick if self.is_exact else self.dial.shown

    def _move_dial(self) -> None:
        if not self._has_moved:
            self._has_moved = True
            self.dial.stepped(self._step)

    def _is_at_awaited_tick(self) -> bool:
        """A call may fall on a round step by chance, if the script cannot have waited for it unnoticed."""
        dial = self.dial
        may_wait_unnoticed = (dial.steps.is_converted or dial.steps.is_compiled) and not dial.batches.cycles
        return self.is_exact or dial.is_at_mark or (may_wait_unnoticed and dial.is_at_round_step)

    def _scale_dial(self) -> None:
        first = self.progress.first_step
        if self.manual is None:
            self.dial.set_scale(Scale(first))
        elif (rhythm := self.hand.rhythms[OPTIMIZERS]).is_regular:
            rate = self.progress.rate or 1.0 if rhythm.usual is None else rhythm.usual
            self.dial.set_scale(Scale(first + rhythm.at(rhythm.tick) - rhythm.tick * rate, rate))
        else:
            self.dial.set_scale(Scale(first, self.hand.mean_rate() or self.progress.rate))

    def _count_steps(self) -> None:
        """Lightning's own counters of optimizer steps show what `global_step` does."""
        value = self.global_step if self.is_exact else self._shown_step
        self.loop.set_steps(value - self.progress.first_step, value)

    def _show(self) -> None:
        loop = self.loop
        loop.watch_total = self.dial.total_batch_idx if self._in_segment and not self.is_exact else int
        if not self._in_segment:
            loop.global_step = self.global_step
        elif self.is_exact:
            # Under manual optimization Lightning's own counter moves with each optimizer, within the step too.
            loop.global_step = self.global_step if self.manual is None else None
        else:
            self.hand.follow(self.dial.shown, in_step=self._in_step)
            self._show_step(self.dial.scale.step_at(self.dial.shown))

    def _show_step(self, value: int) -> None:
        self._shown_step = max(self._shown_step, value)
        self.loop.global_step = self.dial.global_step(self._shown_step)
