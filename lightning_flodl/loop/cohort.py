"""Defines `Cohort`, through which a training loop of the user's own trains on ranks of different speeds."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from types import TracebackType
from typing import SupportsIndex, TypeVar, overload

import torch
from torch.utils.data import DataLoader
from typing_extensions import Self, TypeVarTuple, Unpack

from ..core import overrides
from ..core.options import Averaging, Pacing, Resilience, micro_batches, plain_groups
from ..engine import options
from ..rank.link import Halt
from ..sidecar import config
from ..wire import linux
from . import checkpoints, data as training_data, script_end
from .block import Block, Options
from .calls import Feed
from .position import Request, count
from .span import Span
from .stepping import as_loss

_T = TypeVar("_T")
_U = TypeVar("_U")
_More = TypeVarTuple("_More")


class Cohort:
    def __init__(
        self,
        mode: str = "cpu_cadence",
        *,
        devices: int | str | Sequence[str | torch.device] = "auto",
        pacing: Pacing | Mapping[str, object] | None = None,
        averaging: Averaging | Mapping[str, object] | None = None,
        resilience: Resilience | Mapping[str, object] | None = None,
        micro_batch: int | Sequence[int | None] | None = None,
        run_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """The ranks that train one model together, for [a loop of your own](loops.md). Use it in a `with` block.

        Args:
            mode: As for `ElCheStrategy`.
            devices: This host's devices, one for each rank: a number, or names such as `["cuda:0", "cpu"]`. By default
                they are all GPUs, or one CPU. `launch`, `join`, torchrun and SLURM decide the ranks themselves.
            pacing: As for `ElCheStrategy`.
            averaging: As for `ElCheStrategy`.
            resilience: As for `ElCheStrategy`.
            micro_batch: The most samples that a rank gets at once. The loop must then
                [accumulate](loops.md#accumulating-gradients).
            run_dir: The local folder for the run's record. By default, a new one under `elche`.
        """
        linux.require()
        words = config.overrides()
        settings, outer = overrides.settings(words, mode, **plain_groups(pacing, averaging, resilience)).split_outer()
        sizes = overrides.micro_batch(words, micro_batches(micro_batch))
        self._options = Options(settings, outer, options.chosen_devices(devices), sizes, options.run_folder(run_dir))
        self._last: Block | None = None
        self._is_open = False
        self._has_no_block = False

    def __enter__(self) -> Self:
        self._last = Block(self._options)
        self._last.open()
        self._is_open = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._close(error)

    def open(self) -> Self:
        """Open the cohort for the rest of the script, in place of a `with` block: `cohort = Cohort().open()`."""
        self.__enter__()
        self._has_no_block = True
        script_end.close_with_script(self._close, self._block.session.close)
        return self

    def _close(self, error: BaseException | None) -> None:
        if self._is_open:
            block = self._block
            self._is_open = False
            block.close(error)

    @property
    def _block(self) -> Block:
        if self._last is None or not self._is_open:
            raise RuntimeError(
                "This Cohort is not open. Make the call inside `with Cohort() as cohort:`, or after open()."
            )
        return self._last

    @property
    def rank(self) -> int:
        """This process's number among the ranks, from 0. It can change between spans, as ranks come and go."""
        return (self._last or self._block).session.cohort.rank

    @property
    def size(self) -> int:
        """The number of ranks that there are now."""
        return (self._last or self._block).session.cohort.size

    @property
    def device(self) -> torch.device:
        """This rank's device."""
        return (self._last or self._block).device

    @property
    def step(self) -> int:
        """The optimizer steps so far, as DDP counts them. Inside a span it is an estimate, which may repeat or skip."""
        block = self._last or self._block
        if (training := block.calls.training) is not None:
            training.stepping.has_read_step = True
        return block.position()[1]

    def steps_per_epoch(self, loader: DataLoader[object] | Sequence[object], accumulate: int = 1) -> int:
        """By how much `step` rises in an epoch of this loader. Use it for the length of a schedule."""
        block = self._block
        block.files.has_used_basis = True
        batches = training_data.batches_per_epoch(self._feed(loader).data, block.state.basis)
        return math.ceil(batches / count("accumulate", accumulate))

    @overload
    def setup(self, first: _T, /) -> _T: ...
    @overload
    def setup(self, first: _T, second: _U, /, *more: Unpack[_More]) -> tuple[_T, _U, Unpack[_More]]: ...
    def setup(self, *objects: object) -> object:
        """Take in what the loop trains and keeps, and return it in the same order. Use what this returns.

        It takes modules, optimizers, schedulers, dicts of your own values, and other objects with `state_dict`. Those
        are what a joining rank gets, a stop saves and a resume loads.
        """
        calls = self._block.calls
        if calls.training is not None and not (calls.training.is_over or calls.training.has_left):
            raise RuntimeError("setup() was called during train(). Call it before, or between two calls of train().")
        taken = tuple(map(calls.objects.add, objects))
        return taken[0] if len(taken) == 1 else taken

    def train(
        self,
        loader: DataLoader[object] | Sequence[object],
        *,
        epochs: SupportsIndex | None = None,
        max_steps: SupportsIndex | None = None,
        every: SupportsIndex | None = None,
        accumulate: SupportsIndex = 1,
    ) -> Iterator[Span]:
        """Yield the spans of the training. After a join, a resume or a `load`, it starts where the run stands.

        Args:
            loader: A DataLoader over the whole dataset or over `Shards`, or a sequence of batches such as a `range`.
            epochs: End after so many epochs of this call.
            max_steps: End after so many steps of this call. Give this, `epochs`, or both.
            every: End a span at each multiple of this `step`. One ends with each epoch in any case.
            accumulate: The batches in each optimizer step.
        """
        request = Request.of(epochs, max_steps, every, accumulate)
        feed = self._feed(loader)
        training_data.loader_for(feed.data)
        spans = self._block.calls.spans(feed, request)
        if not self._has_no_block:
            return spans
        return (span.with_batches(self._halting_in_place(iter(span))) for span in self._halting_in_place(spans))

    def stop(self) -> None:
        """End the training on all ranks. A span that is running ends after this step, and is the last."""
        if (training := self._block.calls.training) is not None:
            training.stepping.wants_stop = True

    def log_loss(self, loss: torch.Tensor | float) -> None:
        """Hand over a loss for the run's page: the training loss inside a span, and a validation loss between spans.

        The outer step also backs off if the training loss rises.
        """
        calls = self._block.calls
        if calls.training is not None and calls.is_in_span:
            calls.training.stepping.last_loss = as_loss(loss)
        else:
            calls.around.journal.evaluated([{"loss": as_loss(loss)}])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `setup` was given to a file, between spans. Rank 0 writes, and no rank waits for another."""
        files = self._block.files
        name = os.fspath(path)
        files.save(name, lambda: checkpoints.write(files.checkpoint(), name), is_whole=True)

    def load(self, path: str | os.PathLike[str], *, weights_only: bool = True) -> None:
        """Load such a file into what `setup` was given. Every rank must call it, and gets the file that rank 0 has.

        Before the first `train`, the training then goes on from where the file stands. `weights_only` is as for
        `torch.load`.
        """
        self._block.files.load(os.fspath(path), weights_only=weights_only)

    def _feed(self, loader: object) -> Feed:
        """The data behind a loader that the script has passed. A subclass may know wrappers of loaders."""
        return Feed(loader)

    def _halting_in_place(self, items: Iterator[_T]) -> Iterator[_T]:
        """Turn the end of a run into the `RunAborted` that the script may catch, as the end of a `with` block does."""
        try:
            yield from items
        except Halt as halt:
            self._close(halt)
            raise
