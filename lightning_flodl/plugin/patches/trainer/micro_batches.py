"""Runs a batch's step piece by piece, on a rank with a `micro_batch`.

The batch's transfer hooks run for each piece too, and its other hooks once.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import NoReturn, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.data import DataLoader

from ....data.joining import Join
from ....data.pieces import Pieces
from ....engine.loaders import dataloaders
from ....engine.overrides import Overrides
from ....rank.cohort import listening
from ....rank.tensors import is_dense
from ....rank.torch_internals import marks_of
from ...lightning import types as pl
from ...lightning.flavor import Flavor
from ...lightning.metrics import REFUSE_SYNC
from ...lightning.other_trainers import another_is_running
from .piece_logs import PieceLogs
from .piece_metrics import PieceMetrics

T = TypeVar("T")
STAGES = {"train": "train", "sanity_check": "validation", "validate": "validation", "test": "test"}


def state_of(batch: object) -> list[object]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [marks_of(leaf) if isinstance(leaf, Tensor) and is_dense(leaf) else id(leaf) for leaf in leaves]


class MicroBatches:
    """Has the loaders of one Trainer call split each batch into pieces, and runs the step on each piece.

    Without a `size` it does nothing. `pieces` has the pieces of the running batch, and the first `moved` of them are on
    the device. While they run, `logs` takes the place of the loop's results.
    """

    def __init__(self, trainer: pl.Trainer, flavor: Flavor, size: int | None = None) -> None:
        self.trainer = trainer
        self.flavor = flavor
        self.size = size
        self.pieces: list[object] = []
        self.sizes: list[int] = []
        self.moved = 0
        self.loader = 0
        self.metrics = PieceMetrics(trainer.lightning_module)
        self.logs: PieceLogs | None = None
        self.shown: tuple[object, list[object]] | None = None
        self.workers: WeakKeyDictionary[dataloaders.Loader, object] = WeakKeyDictionary()

    def use(self, size: int, overrides: Overrides) -> None:
        """Split the batches of all loaders that start from now on into pieces of at most `size` samples."""
        is_first_use = self.size is None
        self.size = size
        self.workers.clear()
        if self.trainer.state.fn == "fit" and not self.trainer.lightning_module.automatic_optimization:
            self.refuse("manual optimization, whose `training_step` would step the optimizers for each piece")
        if is_first_use:
            fetcher = self.flavor.get("loops.fetchers:_DataFetcher")
            for name in ("__iter__", "__next__"):
                overrides.patch(fetcher, name, self.splitting(getattr(fetcher, name)))
            overrides.callback(self.workers.clear)

    def refuse(self, what: str, fix: str = "Leave it out, and give every rank a batch size that fits.") -> NoReturn:
        raise ValueError(f"micro_batch={self.size} cannot work with {what}. {fix}")

    def check(self, loader: object) -> None:
        if self.size is None:
            return
        module = self.trainer.lightning_module
        stage = self.stage
        step = getattr(module, "training_step" if stage == "train" else "_".join((stage, "step")))
        if self.flavor.get("utilities.signature_utils:is_param_in_hook_signature")(step, "dataloader_iter", True):
            self.refuse(f"a `{step.__name__}` that takes `dataloader_iter`")
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            self.refuse("a loader that is given whole batches", "Use a DataLoader with a batch_size or batch_sampler.")
        if not dataloaders.iterates_plainly(loader) and (loader.batch_size or torch.inf) > self.size:
            self.refuse(f"{type(loader).__name__}, which has an `__iter__` of its own", "Use a plain DataLoader.")

    @property
    def stage(self) -> str:
        return STAGES.get(getattr(self.trainer.state.stage, "value", "train"), "predict")

    def hook(self, when: str) -> str:
        return "_".join(("on", self.stage, "batch", when))

    def splitting(self, stock: Callable[[pl.Fetcher], object]) -> Callable[[pl.Fetcher], object]:
        """Wraps a fetcher's method, so that the loaders collate their batches in pieces while it runs.

        An iterator keeps the `collate_fn` that it began with, so the user's own passes over a loader stay whole.
        Lightning makes a fetcher and starts it in one go, so the wrapper goes on the class. Another Trainer's fetcher
        passes through.
        """
        trainer = self.trainer
        fit = trainer.fit_loop
        loops = (fit, fit.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop)

        @wraps(stock)
        def fetch(fetcher: pl.Fetcher) -> object:
            is_ours = any(fetcher.combined_loader is loop._combined_loader for loop in loops)
            if another_is_running() or not is_ours:
                return stock(fetcher)
            with Overrides() as overrides:
                for loader in set(fetcher.combined_loader.flattened):
                    overrides.patch(loader, "collate_fn", dataloaders.collate_of(loader, self.size))
                    if loader.persistent_workers and not hasattr(loader, "load_state_dict"):
                        overrides.patch(loader, "_iterator", self.workers.get(loader))
                        overrides.callback(self.keep_workers, loader)
                return stock(fetcher)

        return fetch

    def keep_workers(self, loader: dataloaders.Loader) -> None:
        self.workers[loader] = loader._iterator

    def take(self, batch: object, loader: int) -> object:
        """Keeps the pieces of a fetched batch, and returns the first for Lightning. A whole batch passes through."""
        if self.size is None:
            return batch
        leaves, spec = tree_flatten(batch)
        split = [leaf for leaf in leaves if isinstance(leaf, Pieces)]
        self.pieces = []
        self.moved = 0
        self.loader = loader
        self.shown = None
        if not split:
            return batch
        self.sizes = split[0].sizes
        if any(leaf is not None and (not isinstance(leaf, Pieces) or leaf.sizes != self.sizes) for leaf in leaves):
            self.refuse("several loaders whose batches differ in size", "Give them one batch size, with drop_last.")
        self.pieces = [tree_unflatten([e and e.parts[at] for e in leaves], spec) for at in range(len(self.sizes))]
        return self.pieces[0]

    def arrived(self, first: object) -> object:
        """Takes the first piece once it is on the device, and returns what the batch's hooks get.

        The whole batch is put together only if a hook may look at it, as the user's own do.
        """
        self.pieces[0] = first
        self.moved = 1
        shown = first
        if self.is_looked_at():
            self.pieces = [self.on_device(at) for at in range(len(self.pieces))]
            self.moved = len(self.pieces)
            with torch.inference_mode(False):  # A change to a tensor of that mode would leave no mark.
                shown = Join(self.sizes, "batch", self.refuse_use)(self.pieces)
            self.shown = (shown, state_of(shown))
        return shown

    def is_looked_at(self) -> bool:
        trainer = self.trainer
        ours = (f"{self.flavor.package}.", "lightning_flodl.plugin.")
        holders = [each for owner in (trainer.lightning_module, *trainer.callbacks) for each in type(owner).__mro__]
        hooks = [vars(each).get(self.hook(when)) for each in holders for when in ("start", "end")]
        homes = {getattr(hook, "__module__", None) or "" for hook in hooks if hook is not None}
        return any(not home.startswith(ours) or home.endswith(("throughput_monitor", "writer")) for home in homes)

    def refuse_use(self, what: str) -> NoReturn:
        fix = "Use it in the step, which gets each piece, or make it a dict of tensors with a row per sample."
        self.refuse(f"a batch hook or a prediction that uses {what}, of which the pieces cannot be joined", fix)

    def on_device(self, at: int) -> object:
        trainer = self.trainer
        part = self.pieces[at]
        if at < self.moved:
            return part
        part = trainer.precision_plugin.convert_input(part)
        part = trainer.lightning_module._on_before_batch_transfer(part, dataloader_idx=self.loader)
        call = self.flavor.get("trainer.call:_call_strategy_hook")
        return call(trainer, "batch_to_device", part, dataloader_idx=self.loader)

    def run(self, step: Callable[[int, object], object]) -> list[object]:
        """`step` gets each piece with its number."""
        if self.shown and state_of(self.shown[0]) != self.shown[1]:
            fix = "Make that change in `on_after_batch_transfer`, which gets each piece."
            self.refuse(f"an `{self.hook('start')}` that changes the batch", fix)
        results = self.trainer._results
        logs = PieceLogs(self.metrics)
        outputs = []
        with Overrides() as overrides, listening(self.refuse_collective):
            overrides.callback(REFUSE_SYNC.reset, REFUSE_SYNC.set(self.refuse_collective))
            self.logs = logs
            overrides.callback(setattr, self, "logs", None)
            self.metrics.begin_batch(overrides)
            for at, samples in enumerate(self.sizes):
                piece = self.on_device(at)
                self.metrics.begin_piece(samples / sum(self.sizes))
                logs.begin_piece(samples, partial(self.flavor.get("utilities.data:extract_batch_size"), piece))
                outputs.append(step(at, piece))
        self.shown = None
        self.metrics.end_batch()
        if results is not None:
            logs.pass_on(results)
        return outputs

    def refuse_collective(self, name: str) -> NoReturn:
        self.refuse(f"{name} in a step, once for each piece", "Move that call to the batch's or the epoch's end.")

    def evaluate(self, step: Callable[..., T], batch: object, *rest: object) -> T:
        if not self.pieces:
            return step(batch, *rest)
        outputs = self.run(lambda _, piece: step(piece, *rest))
        self.pieces = []
        join = Join(self.sizes, "predictions" if self.stage == "predict" else "outputs", self.refuse_use)
        return cast(T, join(outputs))

    def closure(self, loop: pl.AutomaticOptimization, whole: pl.Closure, kwargs: Mapping[str, object]) -> pl.Closure:
        """A closure for the optimizer, in place of `whole`, that runs the step and the backward pass on each piece.

        Each piece's loss is weighted by its share of the batch's samples.
        """
        shares = [size / sum(self.sizes) for size in self.sizes]

        def step(at: int, piece: object) -> dict[str, object]:
            result = loop._training_step(OrderedDict(kwargs, batch=piece))
            if not at and whole._zero_grad_fn is not None:
                whole._zero_grad_fn()
            hooks = ["on_before_backward"] * (at > 0) + ["on_after_backward"] * (at < len(shares) - 1)
            if result.closure_loss is not None and whole._backward_fn is not None:
                with self.without_hooks(*hooks):
                    whole._backward_fn(result.closure_loss * shares[at])
            return result.asdict()

        def steps() -> pl.ClosureResult:
            outputs = cast(list[dict[str, Tensor | None]], self.run(step))
            losses = [each.pop("loss") for each in outputs]
            terms = [loss * share for loss, share in zip(losses, shares, strict=True) if loss is not None]
            extra = cast(dict[str, object], Join(self.sizes, "outputs", self.refuse_use)(outputs))
            return loop.output_result_cls(torch.stack(terms).sum(0) if terms else None, extra=extra)

        return type(whole)(steps)

    def without_hooks(self, *names: str) -> Overrides:
        overrides = Overrides()
        for owner in (self.trainer.lightning_module, *self.trainer.callbacks):
            for name in names:
                overrides.patch(owner, name, lambda *_: None)
        return overrides


class FirstPieces:
    """Wraps a fetcher for Lightning's `advance`, which then gets only the first piece of each batch."""

    def __init__(self, fetcher: pl.Fetcher, micro: MicroBatches) -> None:
        self.fetcher = fetcher
        self.micro = micro

    @property
    def done(self) -> bool:
        return self.fetcher.done

    def __next__(self) -> tuple[object, int, int]:
        batch, index, loader = next(self.fetcher)
        return self.micro.take(batch, 0), index, loader
