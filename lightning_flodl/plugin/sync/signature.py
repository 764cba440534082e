"""What must be alike on all ranks, in words, and the check that it is."""

import hashlib
import re
import sys
import warnings
from argparse import Namespace
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from numbers import Real
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from torch import Tensor

from ...core.cohort.handshake import ANY, NUMBER, SOFT, differences, mismatch
from ...core.options import Settings
from ...core.version import __version__
from ...rank.cohort import Cohort, Record
from ...rank.tensors import describe
from ..lightning.types import Trainer

_TRAINER_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "num_sanity_val_steps", "reload_dataloaders_every_n_epochs"),
)
_OPTIMIZER_OPTIONS = {"lr": "the learning rate of ", "weight_decay": "", "momentum": "", "betas": ""}
# Names of what suits a machine or marks a process, and does not change what is learned.
_OF_THE_MACHINE = re.compile(
    r"worker|thread|prefetch|pin_?mem|cuda|cudnn|gpu|cpu|device|cache|compile|verbose|debug|progress|timeout|timestamp"
    r"|download|resume|wandb|tensorboard|offline|quiet|profil"
    r"|micro_?batch|(^|[._])(val|valid|validation|eval|test|predict)_batch|(^|[._])(log|print)_(every|freq|interval)"
    r"|(^|[._])(rank|port|pid|id|seed|jobs|n?procs?|processes|cores|world_size|nodes?|host|shard)$"
    r"|(^|[._])(time|amp|fp16|bf16|tf32|precision|fused|(host|node|shard)_(index|idx))$",
    re.IGNORECASE,
)
_DEPTH, _LONGEST = 5, 64


class Signature(Record):
    words: Mapping[str, str]


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def _leaves(name: str, value: object, depth: int = _DEPTH) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist() if np.prod(value.shape) <= _LONGEST else None
    elif isinstance(value, Namespace | SimpleNamespace) or is_dataclass(value):
        value = getattr(value, "__dict__", None)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        value = dict(enumerate(value[:_LONGEST]))
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key in value if depth else ():
        with suppress(Exception):  # OmegaConf raises for a value that is missing or cannot be resolved.
            yield from _leaves(f"{name}.{key}" if name else str(key), value[key], depth - 1)


def _of_values(values: Mapping[str, object], exempt: Collection[str], where: str = "") -> dict[str, str]:
    """Numbers must agree. Text may be a path or a run's name as well as a choice, so it only gets a warning."""
    signature = {}
    for name, value in _leaves("", values):
        free = any(f"{name}.".startswith(f"{each}.") for each in exempt)
        if _OF_THE_MACHINE.search(name):
            continue
        if isinstance(value, Real):
            signature[NUMBER + name + where] = ANY if free else str(value)
        elif isinstance(value, str):
            signature[SOFT + NUMBER + name + where] = ANY if free or "/" in value else repr(value)
    return signature


def of_optimizers(trainer: Trainer, settings: Settings) -> dict[str, str]:
    """A joining rank gets these from the cohort."""
    signature: dict[str, str] = {}
    for number, optimizer in enumerate(trainer.optimizers):
        for place, group in enumerate(optimizer.param_groups):
            for name, meaning in _OPTIMIZER_OPTIONS.items():
                where = f" ({meaning}optimizer {number}, group {place})"
                signature |= _of_values({name: group.get(name)}, settings.resilience.may_differ, where)
    return signature


def of_setup(trainer: Trainer, settings: Settings, job: int) -> dict[str, str]:
    module = trainer.lightning_module
    call = trainer.state.fn.value if trainer.state.fn else ""
    signature = {"the Trainer call": f"{call} (call {job})", "mode": settings.mode}
    for group in (settings.pacing, settings.averaging, settings.resilience):
        options = {name: value for name, value in asdict(group).items() if name not in ("save_path", "may_differ")}
        signature |= {f"{type(group).__name__}({name})": repr(value) for name, value in options.items()}
    signature |= {f"Trainer({name})": str(getattr(trainer, name, "a time")) for name in _TRAINER_OPTIONS}
    signature |= {f"tensor {spec.name}": f"{spec.dtype}{list(spec.shape)}" for spec in describe(module, None)}
    signature[SOFT + "lightning-flodl"] = __version__
    with suppress(OSError, AttributeError, TypeError):
        script = Path(sys.modules["__main__"].__file__).read_bytes()  # type: ignore[arg-type]
        signature[SOFT + "the script"] = "hash " + short_hash(script.replace(b"\r\n", b"\n"))
    exempt = settings.resilience.may_differ
    for owner, where in ((module, ""), (getattr(trainer, "datamodule", None), " (of the datamodule)")):
        # As they were passed: `setup` may scale one by the number of ranks, which a joining rank sees otherwise.
        for name in ("hparams", "hparams_initial"):
            signature |= _of_values(getattr(owner, name, {}), exempt, where)
    return signature | _of_values({"gradient_clip_val": trainer.gradient_clip_val or 0}, exempt)


def compare(cohort: Cohort, signature: Mapping[str, str]) -> None:
    """Every rank raises the same error if one of them differs."""
    (first, ours), *others = cohort.exchange(Signature(signature)).items()
    for member, theirs in others:
        sides = (ours.words, theirs.words, cohort.name(first), cohort.name(member))
        if error := mismatch(*sides):
            raise ValueError(error)
        if cohort.leads and (warning := differences(*sides, soft=True)):
            warnings.warn(warning, stacklevel=2)
