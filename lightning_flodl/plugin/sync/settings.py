"""Describes in words what a Trainer and its module are set up to do, so that the ranks can compare it."""

from ...core.options import Settings
from ...engine.signature import of_code, of_module, of_settings, of_values
from ..lightning.types import Trainer

_TRAINER_OPTIONS = (
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "val_check_interval", "check_val_every_n_epoch"),
    *("limit_train_batches", "limit_val_batches", "num_sanity_val_steps", "reload_dataloaders_every_n_epochs"),
)


def of_hyperparameters(trainer: Trainer, settings: Settings) -> dict[str, str]:
    """The `hparams` of the module and the datamodule, less those that describe a machine.

    Compare two of these with `handshake.alike` or `handshake.mismatch`, which allow for paths, rounding and
    `may_differ`. They need not be equal to match.
    """
    signature: dict[str, str] = {}
    owners = {"": trainer.lightning_module, " (of the datamodule)": getattr(trainer, "datamodule", None)}
    for where, owner in owners.items():
        # As they were passed: `setup` may scale one by the number of ranks, which a joining rank sees otherwise.
        for name in ("hparams", "hparams_initial"):
            signature |= of_values(getattr(owner, name, {}), settings.resilience.may_differ, where)
    return signature


def of_setup(trainer: Trainer, settings: Settings, job: int) -> dict[str, str]:
    call = trainer.state.fn.value if trainer.state.fn else ""
    signature = {"the Trainer call": f"{call} (call {job})"}
    signature |= of_settings(settings)
    signature |= {f"Trainer({name})": str(getattr(trainer, name, "a time")) for name in _TRAINER_OPTIONS}
    signature |= of_module(trainer.lightning_module)
    signature |= of_code()
    signature |= of_hyperparameters(trainer, settings)
    clipping = {"gradient_clip_val": trainer.gradient_clip_val or 0}
    return signature | of_values(clipping, settings.resilience.may_differ)
