"""Runs a batch's step piece by piece, on a rank with a `micro_batch`.

The batch's transfer hooks run for each piece too, and its other hooks once.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any, NoReturn, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.data import DataLoader

from ...data.joining import Join
from ...data.pieces import Pieces
from ...engine.loaders import dataloaders
from ...engine.overrides import Overrides
from ...rank.cohort import listening
from ...rank.tensors import is_dense
from ...rank.torch_internals import marks_of
from . import types as pl
from .flavor import Flavor
from .metrics import REFUSE_SYNC
from .other_trainers import another_is_running
from .piece_logs import PieceLogs
from .piece_metrics import PieceMetrics

STAGES = {"train": "train", "sanity_check": "validation", "validate": "validation", "test": "test"}


def state_of(batch: object) -> list[object]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [marks_of(leaf) if isinstance(leaf, Tensor) and is_dense(leaf) else id(leaf) for leaf in leaves]


class MicroBatches:
    """Has the loaders of one Trainer call split each batch into pieces, and runs the step on each piece.

    `parts` has the pieces of the running batch, and the first `moved` of them are on the device.
    """

    def __init__(self, trainer: pl.Trainer, flavor: Flavor, size: int) -> None:
        self.trainer = trainer
        self.flavor = flavor
        self.size = size
        self.parts: list[object] = []
        self.sizes: list[int] = []
        self.moved = self.loader = 0
        self.metrics = PieceMetrics(trainer.lightning_module)
        self.shown: tuple[object, list[object]] | None = None
        self.workers: WeakKeyDictionary[dataloaders.Loader, object] = WeakKeyDictionary()

    def take_over(self, overrides: Overrides) -> None:
        trainer = self.trainer
        epochs = self.trainer.fit_loop.epoch_loop
        if trainer.state.fn == "fit" and not trainer.lightning_module.automatic_optimization:
            self.refuse("manual optimization, whose `training_step` would step the optimizers for each piece")
        fetcher = self.flavor.get("loops.fetchers:_DataFetcher")
        for name in ("__iter__", "__next__"):
            overrides.patch(fetcher, name, self.splitting(getattr(fetcher, name)))
        overrides.callback(self.workers.clear)
        overrides.mix_in(trainer.strategy, StepsInPieces, micro=self)
        overrides.mix_in(epochs, AdvancesInPieces, micro=self)
        overrides.mix_in(epochs.automatic_optimization, OptimizesInPieces, micro=self)
        overrides.mix_in(trainer.predict_loop, PredictsInPieces, micro=self)
        for loop in (trainer.validate_loop, trainer.test_loop, epochs.val_loop):
            overrides.mix_in(loop, EvaluatesInPieces, micro=self)

    def refuse(self, what: str, fix: str = "Leave it out, and give every rank a batch size that fits.") -> NoReturn:
        raise ValueError(f"micro_batch={self.size} cannot work with {what}. {fix}")

    def check(self, loader: object) -> None:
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
        leaves, spec = tree_flatten(batch)
        split = [leaf for leaf in leaves if isinstance(leaf, Pieces)]
        self.parts = []
        self.moved = 0
        self.loader = loader
        self.shown = None
        if not split:
            return batch
        self.sizes = split[0].sizes
        if any(leaf is not None and (not isinstance(leaf, Pieces) or leaf.sizes != self.sizes) for leaf in leaves):
            self.refuse("several loaders whose batches differ in size", "Give them one batch size, with drop_last.")
        self.parts = [tree_unflatten([e and e.parts[at] for e in leaves], spec) for at in range(len(self.sizes))]
        return self.parts[0]

    def arrived(self, first: object) -> object:
        """Takes the first piece once it is on the device, and returns what the batch's hooks get.

        The whole batch is put together only if a hook may look at it, as the user's own do.
        """
        self.parts[0] = first
        self.moved = 1
        shown = first
        if self.is_looked_at():
            self.parts = [self.on_device(at) for at in range(len(self.parts))]
            self.moved = len(self.parts)
            with torch.inference_mode(False):  # A change to a tensor of that mode would leave no mark.
                shown = Join(self.sizes, "batch", self.refuse_use)(self.parts)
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
        part = self.parts[at]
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
            if results is not None:
                overrides.patch(results, "log", torch.compiler.disable(logs.log))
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

    def evaluate(self, step: Callable[..., object], batch: object, *rest: object) -> object:
        if not self.parts:
            return step(batch, *rest)
        outputs = self.run(lambda _, piece: step(piece, *rest))
        self.parts = []
        return Join(self.sizes, "predictions" if self.stage == "predict" else "outputs", self.refuse_use)(outputs)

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


class Given:
    """Declares the attribute that `Overrides.mix_in` gives to this module's mixins."""

    micro: MicroBatches


class StepsInPieces(Given, pl.DDPStrategy):
    """A mixin for the strategy that checks each loader, and runs evaluation and prediction steps on each piece."""

    def process_dataloader(self, dataloader: object) -> object:
        self.micro.check(dataloader)
        return super().process_dataloader(dataloader)

    def batch_to_device(self, *args: Any, **kwargs: Any) -> object:
        batch = super().batch_to_device(*args, **kwargs)
        return self.micro.arrived(batch) if self.micro.parts and not self.micro.moved else batch

    def validation_step(self, *args: Any) -> Any:
        return self.micro.evaluate(super().validation_step, *args)

    def test_step(self, *args: Any) -> Any:
        return self.micro.evaluate(super().test_step, *args)

    def predict_step(self, *args: object) -> object:
        return self.micro.evaluate(super().predict_step, *args)


class AdvancesInPieces(Given, pl.EpochLoop):
    """A mixin for the training epoch loop that reads its batches through `FirstPieces`."""

    def advance(self, data_fetcher: pl.Fetcher) -> None:
        try:
            super().advance(cast(pl.Fetcher, FirstPieces(data_fetcher, self.micro)))
        finally:
            self.micro.parts = []


class OptimizesInPieces(Given, pl.AutomaticOptimization):
    """A mixin that makes the optimizer's closure run `training_step` and the backward pass on each piece.

    Each piece's loss is weighted by its share of the batch's samples.
    """

    def _make_closure(self, kwargs: OrderedDict[str, object], optimizer: Optimizer, batch_idx: int) -> Any:
        whole = super()._make_closure(kwargs, optimizer, batch_idx)
        micro = self.micro

        def step(at: int, piece: object) -> dict[str, object]:
            result = self._training_step(OrderedDict(kwargs, batch=piece))
            if not at and whole._zero_grad_fn is not None:
                whole._zero_grad_fn()
            hooks = ["on_before_backward"] * (at > 0) + ["on_after_backward"] * (at < len(micro.sizes) - 1)
            if result.closure_loss is not None and whole._backward_fn is not None:
                with micro.without_hooks(*hooks):
                    whole._backward_fn(result.closure_loss * (micro.sizes[at] / sum(micro.sizes)))
            return result.asdict()

        def steps() -> Any:
            outputs = cast(list[dict[str, Any]], micro.run(step))
            losses = [
                (each.pop("loss"), size / sum(micro.sizes)) for each, size in zip(outputs, micro.sizes, strict=True)
            ]
            terms = [loss * share for loss, share in losses if loss is not None]
            extra = cast(dict[str, object], Join(micro.sizes, "outputs", micro.refuse_use)(outputs))
            return self.output_result_cls(torch.stack(terms).sum(0) if terms else None, extra=extra)

        return type(whole)(steps) if micro.parts else whole


class EvaluatesInPieces(Given, pl.EvaluationLoop):
    """A mixin for a validation or test loop that hands each batch's pieces to `MicroBatches` before the step."""

    def _evaluation_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        super()._evaluation_step(self.micro.take(batch, dataloader_idx), batch_idx, dataloader_idx, dataloader_iter)


class PredictsInPieces(Given, pl.PredictionLoop):
    """A mixin for the prediction loop that hands each batch's pieces to `MicroBatches` before the step."""

    def _predict_step(
        self, batch: object, batch_idx: int, dataloader_idx: int, dataloader_iter: Iterator[object] | None
    ) -> None:
        super()._predict_step(self.micro.take(batch, dataloader_idx), batch_idx, dataloader_idx, dataloader_iter)
