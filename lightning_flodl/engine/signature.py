"""Describes in words what must be alike on all ranks, such as options and hyperparameters, and checks that it is."""

import hashlib
import os
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from enum import Enum
from inspect import isroutine
from numbers import Real
from pathlib import Path, PurePath
from types import SimpleNamespace

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..core.cohort.handshake import ANY, EXISTS, HYPERPARAMETER, SOFT, differences, mismatch
from ..core.options import Settings
from ..core.version import __version__
from ..rank.cohort import CohortHandle
from ..rank.tensors import describe

_OPTIMIZER_OPTIONS = {"lr": "the learning rate of ", "weight_decay": "", "momentum": "", "betas": ""}
# Names of what suits a machine or marks a process, and does not change what is learned.
_OF_THE_MACHINE = re.compile(
    r"worker|thread|prefetch|pin_?mem|cuda|cudnn|gpu|cpu|device|cache|compile|verbose|debug|timeout|timestamp"
    r"|progress(?!ive)|download|resume|wandb|tensorboard|offline|quiet|profil|slurm"
    r"|micro_?batch|(^|[._])(val|valid|validation|eval|test|predict)_batch|(^|[._])(log|print)_(every|freq|interval)"
    r"|(^|[._])(rank|port|pid|seed|jobs|n?procs?|processes|cores|world_size|nodes?|host|shard)$"
    r"|(^|[._])(time|amp|fp16|bf16|tf32|precision|fused|(host|node|shard)_(index|idx))$"
    r"|(^|[._])(accelerator|machine|amp_dtype|log_level|master_addr)$"
    r"|(^|[._])(run|job|exp|experiment|host|node|machine|user)_?(name|id)$"
    r"|(^|[._])(out|output|save|log|logging|checkpoint|ckpt|tmp|temp|run)_?dir$",
    re.IGNORECASE,
)
# A number of this name marks a process. Text of this name, as in `model_id`, mostly chooses what is trained.
_SERIAL_NUMBER = re.compile(r"(^|[._])id$", re.IGNORECASE)
_DEPTH = 5
_MOST_ITEMS = 64
_MOST_CHARACTERS = 200


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _is_path(value: object) -> bool:
    return isinstance(value, str | PurePath) and os.path.exists(os.path.expanduser(value))


def _items(values: Sequence[object]) -> dict[object, object]:
    """The first items of a list, by their places. Unless it lists files, one more stands for the text in the rest."""
    items: dict[object, object] = dict(enumerate(values[:_MOST_ITEMS]))
    if len(values) > _MOST_ITEMS and isinstance(values[0], str) and not _is_path(values[0]):
        rest = [each for each in values[_MOST_ITEMS:] if isinstance(each, str)]
        items["rest"] = f"{len(rest)} more, with hash {short_hash(ascii(rest).encode())}"
    return items


def _leaves(name: str, value: object, depth: int = _DEPTH) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        if np.prod(value.shape) > _MOST_ITEMS:
            return
        value = value.tolist()
    elif isinstance(value, Namespace | SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        value = getattr(value, "__dict__", {})
    elif isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = _items(value)
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key in value if depth else ():
        with suppress(Exception):  # OmegaConf raises for a value that is missing or cannot be resolved.
            yield from _leaves(f"{name}.{key}" if name else str(key), value[key], depth - 1)


def _in_words(value: object) -> str | None:
    """How a value is compared and shown, or None for an object of which we cannot tell what it chooses."""
    if value is None or isinstance(value, Real):
        return str(value)
    if isinstance(value, Enum):
        return _in_words(value.value if isinstance(value.value, str) else value.name)
    if isinstance(value, type) or isroutine(value):
        return getattr(value, "__name__", None)
    if not isinstance(value, str | PurePath):
        return None
    words = repr(str(value))
    if len(words) > _MOST_CHARACTERS:
        words = f"{words[:_MOST_CHARACTERS]}... (hash {short_hash(words.encode())})"
    return words + EXISTS if _is_path(value) else words


def of_values(values: Mapping[str, object], exempt: Collection[str], where: str = "") -> dict[str, str]:
    signature = {}
    for name, value in _leaves("", values):
        if _OF_THE_MACHINE.search(name) or (isinstance(value, Real) and _SERIAL_NUMBER.search(name)):
            continue
        if (words := _in_words(value)) is not None:
            is_exempt = any(f"{name}.".startswith(f"{each}.") for each in exempt)
            signature[HYPERPARAMETER + name + where] = ANY if is_exempt else words
    return signature


def of_optimizers(optimizers: Sequence[Optimizer], settings: Settings) -> dict[str, str]:
    """The optimizers' main options. A joining rank need not match them, since it gets them from the cohort."""
    signature: dict[str, str] = {}
    for number, optimizer in enumerate(optimizers):
        for place, group in enumerate(optimizer.param_groups):
            for name, meaning in _OPTIMIZER_OPTIONS.items():
                where = f" ({meaning}optimizer {number}, group {place})"
                signature |= of_values({name: group.get(name)}, settings.resilience.may_differ, where)
    return signature


def of_settings(settings: Settings) -> dict[str, str]:
    signature = {"mode": settings.mode}
    for group in (settings.pacing, settings.averaging, settings.resilience):
        options = {name: value for name, value in asdict(group).items() if name not in ("save_path", "may_differ")}
        signature |= {f"{type(group).__name__}({name})": repr(value) for name, value in options.items()}
    return signature


def of_module(module: nn.Module) -> dict[str, str]:
    return {f"tensor {spec.name}": f"{spec.dtype}{list(spec.shape)}" for spec in describe(module, None)}


def of_code() -> dict[str, str]:
    """This package's release and the script's hash. Ranks that differ in them only get a warning."""
    signature = {SOFT + "lightning-flodl": __version__}
    with suppress(OSError, AttributeError, TypeError):
        script = Path(sys.modules["__main__"].__file__).read_bytes()  # type: ignore[arg-type]
        signature[SOFT + "the script"] = "hash " + short_hash(script.replace(b"\r\n", b"\n"))
    return signature


def compare(cohort: CohortHandle, signature: Mapping[str, str]) -> None:
    """Every rank raises the same error if one of them differs."""
    (first, ours), *others = cohort.exchange("the ranks' settings", signature).items()
    for member, theirs in others:
        sides = (ours, theirs, cohort.name(first), cohort.name(member))
        if error := mismatch(*sides):
            raise ValueError(error)
        if cohort.leads and (warning := differences(*sides, soft=True)):
            warnings.warn(warning, stacklevel=2)
