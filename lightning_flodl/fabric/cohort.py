"""Adapts a `Cohort` to a Fabric script, which has no `with` block, and saves a state of its own choice."""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import SupportsIndex, TypeVar

import torch
from torch.optim import Optimizer

from ..engine.checkpoint.types import Checkpoint
from ..engine.progress import KEY
from ..loop import checkpoints
from ..loop.calls import Feed
from ..loop.checkpoints import Saved
from ..loop.cohort import Cohort
from ..loop.span import Span
from ..rank.link import Halt

_T = TypeVar("_T")


class FabricCohort(Cohort):
    """A `Cohort` that lasts until the script ends, unless it is closed before."""

    @property
    def is_open(self) -> bool:
        return self._is_open

    def use_devices(self, devices: list[torch.device]) -> None:
        self._options = replace(self._options, devices=devices)

    def open(self, on_new_view: Callable[[], None]) -> None:
        """`on_new_view` is called now, and whenever ranks have come or gone."""
        self.__enter__()
        self._block.session.cohort.watchers.append(on_new_view)
        on_new_view()
        owner = os.getpid()
        show = sys.excepthook

        def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
            try:
                if os.getpid() == owner:
                    self.close(error)
            except BaseException as outcome:
                error = outcome
            if not isinstance(error, SystemExit):
                show(type(error), error, error.__traceback__)

        def at_exit() -> None:
            try:
                if os.getpid() == owner:
                    self.close(None)
            except BaseException as outcome:  # Python would go on to exit with 0.
                on_exception(type(outcome), outcome, None)
                if self._last is not None:
                    self._last.session.close()
                sys.stdout.flush()
                os._exit(1)

        sys.excepthook = on_exception
        atexit.register(at_exit)

    def close(self, error: BaseException | None) -> None:
        self.__exit__(type(error), error, None)

    def spans(
        self,
        feed: Feed,
        epochs: SupportsIndex | None,
        max_steps: SupportsIndex | None,
        every: SupportsIndex | None,
        accumulate: SupportsIndex,
    ) -> Iterator[Span]:
        for span in self._halting_in_place(self._train(feed, epochs, max_steps, every, accumulate)):
            yield span.with_batches(self._halting_in_place(iter(span)))

    def save_with(self, path: str, write: Callable[[Checkpoint], None], optimizers: list[Optimizer]) -> None:
        """Have rank 0 `write` the script's own state, together with the entries that this passes to it.

        If that state has all of the `optimizers`, those entries let training go on from the file. Their tensors share
        the state's storage, and so take no further room.
        """
        block = self._block
        known = block.calls.objects.optimizers
        is_whole = bool(known) and all(any(each is given for given in optimizers) for each in known)
        block.files.save(path, lambda: write({KEY: block.files.checkpoint()} if is_whole else {}), is_whole=is_whole)

    def read_with(self, path: str, load: Callable[[str | Path], Checkpoint], *, continues: bool) -> Checkpoint:
        """Give every rank what rank 0 can `load` from this path. If it `continues`, training goes on from it."""
        block = self._block
        block.files.may_load()
        checkpoint = checkpoints.read_everywhere(block.session.cohort, block.calls.objects, path, load)
        own = checkpoint.pop(KEY, None) if isinstance(checkpoint, dict) else None
        if own is not None and KEY not in own:
            raise ValueError(f"{path} was not written by fabric.save. Load it with fabric.strategy.cohort.load.")
        if own is not None and continues and not block.calls.is_catching_up:
            saved = Saved.of(own, path, is_own=False, weights_only=True)
            saved.note_changes(block.calls.objects)
            block.files.continue_from(saved)
        return checkpoint

    def _halting_in_place(self, items: Iterator[_T]) -> Iterator[_T]:
        """Turn the end of a run into the `RunAborted` that the script may catch, as the end of a `with` block does."""
        try:
            yield from items
        except Halt as halt:
            self.close(halt)
            raise
