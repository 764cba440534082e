"""The default outer rule in a real Trainer."""

import time

import lightning as L
import torch
from torch.nn.utils import parameters_to_vector

from tests.compat.kit import Net, case, everyone, loader

ONE_EPOCH = {"train": loader(800), "max_epochs": 1}


def adam(module):
    return torch.optim.Adam(module.parameters(), 0.01)


def vector(module):
    return parameters_to_vector(module.parameters()).detach().cpu()


@case(ddp=False)
def clamped_weights_stay_within_their_bounds(kit):
    class Clamping(Net):
        def on_before_zero_grad(self, _):
            self.sizes.append(vector(self).abs().max())

        def optimizer_step(self, *args):
            super().optimizer_step(*args)
            self.clamp()

        def on_validation_start(self):
            self.sizes.append(vector(self).abs().max())

        def clamp(self):
            for parameter in self.parameters():
                parameter.data.clamp_(-0.25, 0.25)

    model = Clamping(adam, norm=False)
    model.sizes = []
    model.clamp()
    kit.fit(model, val_check_interval=20, elche=kit.uneven(), **ONE_EPOCH)
    assert max(report.outer_scale for report in kit.trace.reports) > 1
    assert max(model.sizes) == vector(model).abs().max() == 0.25


@case(ddp=False)
def hooks_see_the_average_and_steps_start_ahead_of_it(kit):
    class Watching(L.Callback):
        def __init__(self):
            self.ahead, self.checked, self.shown = 0, 0, None

        def on_before_optimizer_step(self, trainer, module, optimizer):
            self.hook = optimizer.register_step_post_hook(lambda *_: self.stepped(module))

        def stepped(self, module):
            """With no momentum, the step is known, and so is the point from which it was taken."""
            self.own = vector(module)
            steps = [0.01 * each.grad / (each.grad.abs() + 1e-8) for each in module.parameters()]
            origin = self.own + parameters_to_vector(steps).cpu()
            self.ahead += self.shown is not None and not origin.allclose(self.shown, atol=1e-6)
            self.shown = None
            self.hook.remove()

        def on_window_end(self, trainer, module, report):
            self.last = report

        def on_validation_start(self, trainer, module):
            self.shown, mass = vector(module), torch.tensor(self.last.mass)
            torch.testing.assert_close(self.shown, mass / mass.sum() @ torch.stack(everyone(self.own)))
            self.checked += 1

    watching, blocking = Watching(), {"max_overshoot": 0} if kit.system == "cpu_async" else {}
    model = Net(lambda module: torch.optim.Adam(module.parameters(), 0.01, betas=(0.0, 0.0)), norm=False)
    kit.fit(model, watching, val_check_interval=20, elche=kit.uneven(**blocking), **ONE_EPOCH)
    assert watching.checked == 200 // kit.ranks // 20 and max(everyone(watching.ahead)) > 0


@case(ddp=False)
def what_a_hook_sets_or_freezes_is_not_moved(kit):
    class Resetting(Net):
        def on_validation_end(self):
            self.validations += 1
            if self.validations == 2:
                self.net[2].bias.data.fill_(3)
            if self.validations == 3:
                self.net[0].requires_grad_(False)
            self.left = vector(self)

        def on_train_batch_start(self, *_):
            if self.validations in (2, 3) and self.left is not None:
                self.kept.append(vector(self).equal(self.left))
            self.left = None

        def on_window_end(self, report):
            self.left = None

    model = Resetting(adam, norm=False)
    model.validations, model.left, model.kept = 0, None, []
    kit.fit(model, val_check_interval=20, elche=kit.uneven(), **ONE_EPOCH)
    assert model.kept == [True, True]


@case(ddp=False)
def a_rank_that_would_only_delay_a_short_epoch_gets_no_step(kit):
    class Lopsided(Net):
        steps = 0

        def training_step(self, batch, batch_idx):
            time.sleep(0.15 if self.global_rank else 0.005)
            self.steps += 1
            return self.loss(batch)

    trainer = kit.trainer(max_epochs=20 if kit.windowed else 2)
    trainer.callbacks.remove(kit.trace)  # A hook at the epoch's end would get every rank a step.
    trainer.fit(model := Lopsided(), loader(4 * kit.ranks))
    steps = everyone(model.steps)
    assert steps[1] <= 4 and sum(steps) == kit.ranks * trainer.max_epochs, steps


@case(ddp=False)
def steps_without_lightnings_wrapper_count_in_full(kit):
    class Raw(L.LightningModule):
        """Each step lowers the first value by one."""

        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.values = torch.nn.Parameter(torch.tensor([0.0, -1000.0, 1000.0]))

        def training_step(self, batch):
            time.sleep(0.002)
            optimizer = self.optimizers(use_pl_optimizer=False)
            optimizer.zero_grad()
            self.manual_backward(self.values[0])
            optimizer.step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    pacing = {"window": 5, "ratios": [1] * kit.ranks} if kit.windowed else {}
    kit.fit(Raw(), train=loader(160 * kit.ranks), val=None, max_epochs=1, elche={"pacing": pacing})
    assert -44 < kit.model.values[0] < -36, kit.model.values
