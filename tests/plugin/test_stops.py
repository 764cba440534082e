"""How often a fit is said to validate, against how often a plain Trainer does."""

from types import SimpleNamespace

import lightning as L
import pytest
from lightning.pytorch.demos.boring_classes import BoringModel

from lightning_flodl.engine.progress import Extent
from lightning_flodl.plugin.clock.stops import steps_between_validations

RANKS, EPOCHS, BATCHES = 3, 6, 12


class Model(BoringModel):
    validations = 0

    def on_validation_start(self):
        self.validations += 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"check_val_every_n_epoch": 3},
        {"val_check_interval": 5},
        {"val_check_interval": 0.25, "check_val_every_n_epoch": 2, "accumulate_grad_batches": 2},
        {"val_check_interval": 18, "check_val_every_n_epoch": None, "accumulate_grad_batches": 2},
    ],
    ids=str,
)
def test_the_steps_between_validations(options):
    limits = {"max_epochs": EPOCHS, "limit_train_batches": BATCHES, "limit_val_batches": 1}
    trainer = L.Trainer(accelerator="cpu", barebones=True, **limits, **options)
    trainer.fit(model := Model())
    ticks = BATCHES // trainer.accumulate_grad_batches
    clock = SimpleNamespace(
        loop=SimpleNamespace(trainer=trainer, validates_by_time=False),
        extent=Extent(RANKS * ticks, BATCHES, ticks, dealt=True),
        progress=SimpleNamespace(accumulate=trainer.accumulate_grad_batches, nominal=RANKS),
    )
    assert steps_between_validations(clock) == RANKS * trainer.global_step / model.validations
