"""Start hooks that only rank 0 runs."""

from types import SimpleNamespace

import pytest
import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_flodl.engine.overrides import Overrides
from lightning_flodl.plugin.patches.script.late_starts import LateStarts


class Starting:
    def __init__(self):
        self.calls = []

    @rank_zero_only
    def setup(self, trainer):
        self.calls.append("setup")

    def on_fit_start(self, trainer):
        self.calls.append("every rank")
        if trainer.is_global_zero:
            self.calls.append("must not run twice")

    def on_train_start(self, trainer):
        """Guarded."""
        if trainer.global_rank != 0:
            return
        self.calls.append(trainer.state.stage)

    def on_validation_start(self, trainer):
        if trainer.is_global_zero:
            self.calls.append("a validation that is over")

    def on_train_epoch_start(self, trainer, epoch):
        if trainer.is_global_zero:
            self.calls.append(epoch)


def test_a_new_rank_zero_runs_the_hooks_that_did_nothing_before(monkeypatch):
    trainer = SimpleNamespace(is_global_zero=False, global_rank=1, state=SimpleNamespace(stage="train"))
    monkeypatch.setattr(rank_zero_only, "rank", 1, raising=False)
    with Overrides() as overrides:
        late, callback = LateStarts(trainer, overrides), Starting()
        late.watch(callback)
        for hook in (callback.setup, callback.on_fit_start, callback.on_train_start):
            hook(trainer)
        for epoch in (0, 1):
            callback.on_train_epoch_start(trainer, epoch)
        trainer.state.stage = "validate"
        callback.on_validation_start(trainer)
        trainer.state.stage, trainer.is_global_zero, trainer.global_rank, rank_zero_only.rank = "test", True, 0, 0
        late.catch_up(has_trained=False)
        late.catch_up(has_trained=False)
    assert callback.calls == ["every rank", "setup", "train", 1] and trainer.state.stage == "test"


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_late_hook_may_set_the_first_weights_but_not_replace_trained_ones(has_trained):
    class Loading(torch.nn.Linear):
        def on_fit_start(self):
            if trainer.is_global_zero:
                torch.nn.init.uniform_(self.weight, 5, 6)
                trainer.optimizers[0].param_groups[0]["lr"] = 5
                self.has_started = True

    module = Loading(1, 1)
    trainer = SimpleNamespace(is_global_zero=False, state=SimpleNamespace(stage="train"), lightning_module=module)
    trainer.optimizers = [torch.optim.SGD(module.parameters(), 0.1)]

    def training():
        return module.weight.item(), trainer.optimizers[0].param_groups[0]["lr"], torch.get_rng_state().tolist()

    with Overrides() as overrides:
        late = LateStarts(trainer, overrides)
        late.watch(module)
        module.on_fit_start()
        before = training()
        trainer.is_global_zero = True
        late.catch_up(has_trained=has_trained)
    assert module.has_started
    assert [now == then for now, then in zip(training(), before, strict=True)] == [has_trained] * 3
