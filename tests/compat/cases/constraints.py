"""What a script keeps true of its weights stays true, though windows start ahead of the average."""

import lightning as L
import torch
from torch import nn

from tests.compat.kit import Net, case, everyone, loader

WIDTH = 24


class Constrained(Net):
    """Each of its square matrices is held to something, and the loss pulls it away from that."""

    def __init__(self, names):
        super().__init__(lambda module: torch.optim.Adam(module.parameters(), 0.01), norm=False)
        self.held = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in names})
        self.broken = set()

    def loss(self, batch):
        self.check()
        inputs = (batch[0] @ torch.arange(4.0 * WIDTH, device=self.device).view(4, WIDTH)).sin()
        return super().loss(batch) + sum(
            (layer(inputs) - 9 * inputs.roll(1, 1)).square().mean() for layer in self.held.values()
        )

    def check(self):
        self.broken |= {name for name, layer in self.held.items() if not self.holds(name, layer.weight.data)}


class Projecting(Constrained):
    """Its rows stay in the unit ball, and on the simplex."""

    def __init__(self, hook):
        super().__init__(["ball", "simplex"])
        self.hook = hook
        self.project()

    def project(self):
        self.held.ball.weight.data.renorm_(2, 0, 1)
        simplex = self.held.simplex.weight.data.clamp_(min=1e-4)
        simplex /= simplex.sum(1, keepdim=True)

    def holds(self, name, weight):
        if name == "ball":
            return weight.norm(dim=1).max() < 1 + 1e-5
        return weight.min() > 0 and (weight.sum(1) - 1).abs().max() < 1e-5

    def on_train_batch_end(self, *_):
        if self.hook == "on_train_batch_end":
            self.project()


class ProjectingInItsStep(Projecting):
    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.project()


class EditingGradients(Constrained):
    """One matrix is pruned in the middle of the run, and the rows of another keep their sums."""

    def __init__(self):
        super().__init__(["pruned", "centred"])
        self.register_buffer("mask", torch.rand(WIDTH, WIDTH) < 0.5)
        self.held.centred.weight.data -= self.held.centred.weight.data.mean(1, keepdim=True)
        self.make_optimizers = lambda module: torch.optim.SGD(module.parameters(), 0.02)

    def on_before_optimizer_step(self, _):
        pruned, centred = self.held.pruned.weight, self.held.centred.weight
        if self.global_step == 23:
            pruned.data[self.mask] = 0
        if self.global_step >= 23:
            pruned.grad[self.mask] = 0
        centred.grad -= centred.grad.mean(1, keepdim=True)

    def holds(self, name, weight):
        if name == "centred":
            return weight.sum(1).abs().max() < 1e-4
        return self.global_step < 40 or not weight[self.mask].any()


@case(ddp=False)
def constraints_on_weights_hold_in_every_step(kit):
    under_sgd = Projecting("on_train_batch_end")
    under_sgd.make_optimizers = lambda module: torch.optim.SGD(module.parameters(), 0.02)
    models = [Projecting("on_train_batch_end"), under_sgd, ProjectingInItsStep("optimizer_step"), EditingGradients()]
    for model in models:
        elche = {**kit.uneven(), "averaging": {"outer": "extrapolate"}}
        kit.fit(model, train=loader(400), max_epochs=1, val_check_interval=25, elche=elche)
        model.check()
        assert max(report.outer_scale for report in kit.trace.reports) > 1
        assert not any(everyone(model.broken)), (type(model).__name__, model.broken)


@case(ddp=False)
def all_ranks_flatten_to_the_same_start(kit):
    class Starts(L.Callback):
        def __init__(self):
            self.seen = []

        def on_window_end(self, trainer, module, report):
            self.seen.append(trainer.strategy.call.model.reducer.start.fingerprint)

    model, starts = Constrained(["free"]), Starts()
    model.holds = lambda *_: True
    kit.fit(model, starts, train=loader(160), max_epochs=1, elche=kit.uneven())
    assert all(seen == starts.seen for seen in everyone(starts.seen))
    assert all(starts.seen) if kit.windowed else not any(starts.seen)
