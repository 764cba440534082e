"""Carries out the script's own saves and loads, and reads the state that `--resume` has chosen."""

import logging
from collections.abc import Callable

from ..engine.checkpoint import copies, reading
from ..engine.checkpoint.types import RUN, Checkpoint
from ..wire import stamps
from . import checkpoints
from .calls import Calls
from .checkpoints import Saved

log = logging.getLogger(__name__)


class Files:
    """Saves and loads the objects of one block.

    The script `has_used_basis` if it has computed something from the number of ranks that the run began with.
    """

    def __init__(self, calls: Calls) -> None:
        self.has_used_basis = False
        self._calls = calls
        self._around = calls.around
        self._cohort = calls.around.session.cohort
        # The saves that rank 0 was to make since the ranks last met: its member, the path, and how to make it again.
        self._entrusted: list[tuple[int, str, Callable[[], None] | None]] = []
        calls.after_meeting = self._make_up_for_lost_writer

    def checkpoint(self, *, is_after_span: bool = True) -> Checkpoint:
        parts = self._calls.parts
        outer = {} if parts is None else parts.model.outer_state()
        mark = None if parts is None else parts.held
        return checkpoints.build(self._calls.objects, self._around.state, outer, mark, is_after_span=is_after_span)

    def save(self, path: str, write: Callable[[], None], *, is_whole: bool) -> None:
        """Have rank 0 `write` a file. If that `is_whole`, `--resume` may go on from it."""
        self._refuse_in_span("save")
        if self._calls.is_catching_up or self._around.measures is not None:
            return
        is_average = self._holds_average()

        def write_and_tell() -> None:
            state = self._around.state
            link = self._cohort.link
            if state.runs_again:
                stamps.set_aside(path, state.run, state.fit)
            with self._around.journal.doing("checkpoint"):
                write()
            if not self._around.session.local:
                copies.send(link, path)
            if is_whole and is_average and state.progress is not None:
                copies.announce(link, path, state.fit, state.progress.step)
            else:
                copies.announce(link, path)

        if self._cohort.leads:
            write_and_tell()
        else:
            self._entrusted.append((self._cohort.view.members[0], path, write_and_tell if is_average else None))

    def read_own_state(self, path: str) -> None:
        if not path:
            return
        state = self._around.state
        saved = Saved.read(self._cohort, self._calls.objects, path, is_own=True, weights_only=False)
        reading.check_run(saved.stored, state.run, path)
        state.is_own = True
        self._go_on_from(saved)

    def may_load(self) -> bool:
        """Prepare for a load, which is a meeting of all ranks. It is left out if a later state is to come."""
        self._refuse_in_span("load")
        if self._calls.training is not None and self._calls.training.has_left:
            self._calls.end_training()
        return not self._calls.is_catching_up

    def load(self, path: str, *, weights_only: bool) -> None:
        if not self.may_load():
            return
        objects = self._calls.objects
        saved = Saved.read(self._cohort, objects, path, is_own=False, weights_only=weights_only)
        is_of_later_call = saved.position is not None and saved.position.call > 1 and not self._calls.has_begun
        if is_of_later_call and saved.rest["counts"] != objects.counts():  # More is set up on the way to that call.
            self.continue_from(saved)
            return
        steps = [schedule.moved_to for schedule in objects.schedules]
        saved.load_into(objects)
        if self._calls.has_begun:  # The cohort's step goes on from where it is.
            for schedule, step in zip(objects.schedules, steps, strict=True):
                schedule.moved_to = step
        self.continue_from(saved)

    def continue_from(self, saved: Saved) -> None:
        """Have the training begin where this state stands, unless it has begun."""
        if self._calls.has_begun or saved.position is None or self._around.measures is not None:
            return
        nominal = saved.progress.nominal
        if self.has_used_basis and nominal != self._around.state.basis.nominal:
            raise ValueError(
                f"{saved.path} counts its steps as on {nominal} rank(s), and steps_per_epoch() has counted them for "
                f"{self._around.state.basis.nominal}. Use {nominal}, or resume with `flodl-lightning launch --resume`."
            )
        saved.position.is_last = False
        self._go_on_from(saved)
        self._around.state.progress = saved.progress

    def _go_on_from(self, saved: Saved) -> None:
        self._calls.saved = saved
        self._around.session.has_resumed = True
        self._around.state.basis = saved.progress.basis
        self._around.state.resumed_run = saved.stored.get(RUN, "")

    def _refuse_in_span(self, what: str) -> None:
        if self._calls.is_in_span:
            raise RuntimeError(
                f"{what}() was called inside a span, where the ranks hold different models. Call it behind `for batch "
                "in span`, and let that loop run to its end. train(every=N) ends a span at each multiple of N steps."
            )

    def _holds_average(self) -> bool:
        """Whether the model is that of the last span's end. The script may have put other weights into it."""
        parts = self._calls.parts
        return parts is not None and parts.held is not None and not parts.model.reducer.changed_kinds()

    def _make_up_for_lost_writer(self, living: tuple[int, ...]) -> None:
        """If rank 0 has died since the script saved, it may not have written its files."""
        entrusted = self._entrusted
        self._entrusted = []
        for writer, path, write in entrusted if self._cohort.leads else ():
            if writer in living:
                continue
            if write is not None and self._holds_average():
                write()
            else:
                log.warning("flodl: the rank that was to write %s is lost, so that file may be an older one.", path)
