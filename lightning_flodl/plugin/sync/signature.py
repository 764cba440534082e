"""What must be alike on all ranks, in words, and the check that it is."""

import hashlib
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ...core.cohort.handshake import SOFT, differences, mismatch
from ...core.options import Settings
from ...core.version import __version__
from ...rank.cohort import Cohort, Record
from ...rank.tensors import describe
from ..lightning.types import Trainer

_TRAINER_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "num_sanity_val_steps", "reload_dataloaders_every_n_epochs"),
)
SUBSET = SOFT + "the Subset"


class Signature(Record):
    words: Mapping[str, str]


def short_hash(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=4).hexdigest()


def of_setup(trainer: Trainer, settings: Settings, job: int) -> dict[str, str]:
    module = trainer.lightning_module
    call = trainer.state.fn.value if trainer.state.fn else ""
    signature = {"the Trainer call": f"{call} (call {job})", "mode": settings.mode}
    for group in (settings.pacing, settings.averaging, settings.resilience):
        options = {name: value for name, value in asdict(group).items() if name != "save_path"}
        signature |= {f"{type(group).__name__}({name})": repr(value) for name, value in options.items()}
    signature |= {f"Trainer({name})": repr(getattr(trainer, name, "a time")) for name in _TRAINER_OPTIONS}
    signature |= {f"tensor {spec.name}": f"{spec.dtype}{list(spec.shape)}" for spec in describe(module, None)}
    signature[SOFT + "lightning-flodl"] = __version__
    with suppress(OSError, AttributeError, TypeError):
        script = Path(sys.modules["__main__"].__file__).read_bytes()  # type: ignore[arg-type]
        signature[SOFT + "the script"] = "hash " + short_hash(script.replace(b"\r\n", b"\n"))
    simple = (bool, int, float, str, type(None))
    hparams = {name: value for name, value in module.hparams.items() if isinstance(value, simple)}
    return signature | {f"{SOFT}hyperparameter {name}": repr(value) for name, value in hparams.items()}


def compare(cohort: Cohort, signature: Mapping[str, str]) -> None:
    """Every rank raises the same error if one of them differs."""
    (first, ours), *others = cohort.exchange(Signature(signature)).items()
    for member, theirs in others:
        sides = (ours.words, theirs.words, cohort.name(first), cohort.name(member))
        if error := mismatch(*sides):
            raise ValueError(error)
        if cohort.leads and (warning := differences(*sides, soft=True)):
            if SUBSET.removeprefix(SOFT) in warning:
                warning += (
                    "\nTHE RANKS HOLD DIFFERENT SUBSETS, so samples are repeated or left out, and validation data may "
                    "be trained on. Give random_split a seeded generator, or call seed_everything first."
                )
            warnings.warn(warning, stacklevel=2)
