"""Start hooks that only rank 0 runs."""

from types import SimpleNamespace

from lightning_utilities.core.rank_zero import rank_zero_only

from lightning_flodl.engine.overrides import Overrides
from lightning_flodl.plugin.lightning.late_starts import LateStarts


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
        late.catch_up()
        late.catch_up()
    assert callback.calls == ["every rank", "setup", "train", 1] and trainer.state.stage == "test"
