"""Describes a `fit` when it is called, so that a resumed run can tell it from the script's other fits."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from types import SimpleNamespace
from typing import cast
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from ...core.options import Settings
from ...core.protocol.messages import Identity
from ...engine.loaders.dataloaders import sized_len
from ...engine.signature import short_hash
from ...rank.frozen import fingerprint
from ..lightning.types import Trainer
from ..sync.settings import of_hyperparameters

# A user may resume a fit in order to make it longer.
_LENGTH = re.compile(r"epochs$|(max|total|train|training|num)_(steps|iters|iterations)$|max_time$")
_LIMITS = ("max_epochs", "max_steps", "limit_train_batches", "accumulate_grad_batches", "default_root_dir")
_COUNTERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_MOST_VALUES = 64
_fitted: WeakSet[nn.Module] = WeakSet()


def of_fit(trainer: Trainer, settings: Settings, arguments: Sequence[object]) -> Identity:
    """`arguments` are those of `fit`: the Trainer has yet to take in its loaders and its datamodule."""
    module = trainer.lightning_module
    datamodule = next((each for each in arguments if each is not module and hasattr(each, "hparams")), None)
    hyperparameters = _in_words(module, datamodule, settings)
    lengths = {name: value for name, value in hyperparameters.items() if _LENGTH.search(name.partition(" (")[0])}

    kind = {name: value for name, value in hyperparameters.items() if name not in lengths}
    kind["the module's class"] = type(module).__qualname__

    traits = {"the seed": os.environ.get("PL_GLOBAL_SEED", "none")}
    loaders = [each for each in arguments if isinstance(each, DataLoader)]
    if loaders:
        traits["the training data"] = _data_in_words(loaders[0].dataset)
    if module not in _fitted:
        traits |= _of_new_module(module, settings)
    _fitted.add(module)

    hints = lengths | {name: str(getattr(trainer, name)) for name in _LIMITS}
    hints["checkpoints"] = str([getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks])
    hints["ckpt_path"] = str([each for each in arguments if isinstance(each, str | os.PathLike)])
    first = next(module.parameters(), None)
    if first is not None and not nn.parameter.is_lazy(first) and _is_dense(first):
        hints["the first weights"] = fingerprint(first.detach())
    return Identity(kind, traits, hints)


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta


def _in_words(module: object, datamodule: object, settings: Settings) -> dict[str, str]:
    holder = SimpleNamespace(lightning_module=module, datamodule=datamodule)
    return of_hyperparameters(cast(Trainer, holder), settings)


def _data_in_words(dataset: object) -> str:
    words = f"{type(dataset).__name__} of {sized_len(dataset)}"
    if isinstance(dataset, Subset):
        indices = dataset.indices.tolist() if hasattr(dataset.indices, "tolist") else list(dataset.indices)
        words += f", indices with hash {short_hash(repr(indices).encode())}"
    return words


def _of_new_module(module: nn.Module, settings: Settings) -> Mapping[str, str]:
    """What a module was built with, if it does not call `save_hyperparameters`: its numbers and its small counters."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    numbers: dict[str, object] = {name: value for name, value in public.items() if isinstance(value, Real)}
    for name, buffer in module.named_buffers(recurse=False):
        is_plain = type(buffer) is Tensor and _is_dense(buffer)
        if is_plain and buffer.dtype in _COUNTERS and buffer.numel() <= _MOST_VALUES:
            numbers[name] = buffer.tolist()
    numbers.pop("training", None)
    words = _in_words(SimpleNamespace(hparams=numbers), None, settings)
    return {name: value for name, value in words.items() if not _LENGTH.search(name)}
