"""Optimizers, precision, and models whose tensors are shared, frozen or late."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, GradientAccumulationScheduler, ModelCheckpoint, ModelPruning
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import default_collate

from tests.compat.kit import ON_GPU, Counting, Net, case, everyone, lag, loader, sgd


@case
def accumulation(kit):
    class Checking(Counting):
        pending = 0

        def on_after_backward(self):
            self.pending += 1

        def on_before_optimizer_step(self, optimizer):
            touched = int((self.visits.rows.grad[..., 0] != 0).sum())
            assert kit.ddp or 0 < touched <= 4 * self.pending <= 12, "an accumulation was split, or not cleared"
            self.pending = 0

    trace = kit.fit(Checking(83, 2), accumulate_grad_batches=3)
    kit.assert_once(kit.model.counts)
    return trace + kit.fit(Net(), GradientAccumulationScheduler({0: 4, 1: 1, 2: 2}), max_epochs=3)


@case
def clipping(kit):
    model = Net(lambda module: sgd(module, 1.0))
    before = model.net[0].weight.detach().clone()
    trace = kit.fit(model, gradient_clip_val=1e-3, max_epochs=1)
    assert 0 < (model.net[0].weight - before).norm() <= 22e-3
    return trace


@case
def precision(kit):
    traces = []
    for name in ("bf16-mixed", "bf16-true", "16-true", "64-true", *(["16-mixed"] if ON_GPU else [])):
        traces.append(kit.fit(Net(lambda module: sgd(module, 0.05), norm=False), precision=name))
        assert kit.last.callback_metrics["val"] < 1, name  # It starts above 4.
    return traces


@case(ddp=False)
def half_precision_keeps_small_averages(kit):
    class Nudged(Net):
        def __init__(self):
            super().__init__()
            self.value = nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            # One unit in the last place, on rank 1 alone: its share of that is less than bfloat16 can hold.
            return -self.value * 2**-7 * (self.global_rank == 1)

        def configure_optimizers(self):
            return torch.optim.SGD([self.value], 1.0)

    pacing = {"window": 1, "ratios": [3] + [1] * (kit.ranks - 1)} if kit.windowed else {}
    elche = {"pacing": pacing, "averaging": {"outer": "mean"}}
    kit.fit(Nudged(), train=loader(240), val=None, precision="bf16-true", max_epochs=1, elche=elche)
    expected = 1 + sum(report.steps[1] ** 2 / sum(report.steps) for report in kit.trace.reports) * 2**-7
    assert expected > 1.01 and abs(kit.model.value.item() - expected) <= 2**-7


class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        lag(self.global_rank)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(
                    sign * (self.critic(self.generator(batch[0])) - self.critic(batch[0])).tanh().mean()
                )
                optimizer.step()
        by_step, by_epoch = self.lr_schedulers()
        by_step.step()
        if self.trainer.is_last_batch:
            by_epoch.step()

    def configure_optimizers(self):
        optimizers = [sgd(self.critic, 0.1), sgd(self.generator, 0.1)]
        return optimizers, [lr_scheduler.ExponentialLR(optimizer, 0.95) for optimizer in optimizers]


@case
def manual_optimization(kit):
    saver = ModelCheckpoint(every_n_train_steps=6, save_top_k=-1)
    trace = kit.fit(Gan(), saver, val=None)
    weights = torch.cat([parameter.flatten() for parameter in kit.model.parameters()]).tolist()
    return {"all": [trace, kit.checkpoints(), kit.fit(Gan(), val=None, max_steps=9)], "sync": weights}


@case(ddp=False)
def a_batch_that_is_none(kit):
    def collate(samples):
        indices = [int(sample[2]) for sample in samples]
        # One begins an accumulation and two end one. None ends a rank's last, whose gradient Lightning would drop.
        return dropped.extend(indices) if {8, 9, 37} & set(indices) else default_collate(samples)

    for accumulate in (1, 2):
        dropped = []
        train = loader(160, collate_fn=collate)
        kit.fit(Counting(160), train=train, max_epochs=1, accumulate_grad_batches=accumulate, elche=kit.uneven())
        dropped = {index for each in everyone(dropped) for index in each}
        assert dropped and kit.model.counts == [int(index not in dropped) for index in range(160)]


class Plain(torch.optim.Optimizer):
    """SGD of the user's own, which keeps its weights within bounds."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for parameter in self.param_groups[0]["params"]:
            self.update(parameter, self.state[parameter], -0.01 * parameter.grad)

    def update(self, parameter, state, change):
        state.setdefault("first", parameter.clone())
        parameter.add_(change).clamp_(-0.4, 0.4)


class Master(Plain):
    def update(self, parameter, state, change):
        parameter.copy_(state.setdefault("master", parameter.double()).add_(change))


class Lookahead(Plain):
    def update(self, parameter, state, change):
        slow, state["step"] = state.setdefault("slow", parameter.clone()), state.get("step", 0) + 1
        parameter.add_(change)
        if state["step"] % 5 == 0:
            parameter.copy_(slow.lerp_(parameter, 0.5))


class ScheduleFree(Plain):
    def update(self, parameter, state, change):
        fast, state["step"] = state.setdefault("z", parameter.clone()), state.get("step", 0) + 1
        parameter.lerp_(fast, 1 / state["step"]).add_(change * (1 - 0.9 * (1 - 1 / state["step"])))
        fast.add_(change)


@case(ddp=False)
def optimizers_that_undo_the_average(kit):
    # Not above: this import takes seconds, which every cohort and every worker of pytest would pay.
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def fit(make):
        model = Net(lambda module: make(module.parameters()), norm=False)
        model.net.insert(1, nn.Linear(8, 8))
        model.net.insert(1, nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)))
        kit.fit(model, train=loader(160), val=loader(8), max_epochs=1, elche=kit.uneven())

    fit(Plain)
    for kind in (Master, Lookahead, ScheduleFree):
        with pytest.raises(RuntimeError, match=f"{kind.__name__} keeps its own copy of the weights"):
            fit(kind)
    with pytest.raises(RuntimeError, match="ZeroRedundancyOptimizer calls broadcast in its step"):
        fit(lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.01))


@case
def the_check_of_an_optimizer_leaves_no_trace(kit):
    class Subclass(torch.optim.SGD):
        pass

    kit.fit(Net(lambda module: Subclass(module.parameters(), 0.02), norm=False), val=None)
    return {"sync": torch.cat([parameter.flatten() for parameter in kit.model.parameters()]).tolist()}


@case
def unused_frozen_and_tied(kit):
    model = Net()
    model.unused, model.tied = nn.Linear(3, 3), nn.Linear(4, 8)
    model.tied.weight = model.net[0].weight
    model.net[2].requires_grad_(False)
    before = copy.deepcopy(model.state_dict())
    trace = kit.fit(model)
    assert model.tied.weight is model.net[0].weight and not model.tied.weight.equal(before["tied.weight"])
    assert all(model.state_dict()[name].equal(before[name]) for name in ("unused.weight", "net.2.weight"))
    return trace


@case
def ema_teacher(kit):
    class Student(Net):
        def __init__(self):
            super().__init__(norm=False)
            self.teacher = copy.deepcopy(self.net).requires_grad_(False)

        @torch.no_grad()
        def on_train_batch_end(self, *_):
            for slow, fast in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                slow.lerp_(fast, 0.1)

    model = Student()
    before = model.teacher[0].weight.clone()
    trace = kit.fit(model, val_check_interval=4)
    assert not model.teacher[0].weight.equal(before)
    return {"all": trace, "sync": model.teacher[0].weight.flatten().tolist()}


@case
def unfreezing(kit):
    class Unfreeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.frozen = module.net[0].weight.detach().cpu().clone()
                self.unfreeze_and_add_param_group(module.net[0], optimizer)

    model, callback = Net(), Unfreeze()
    before = model.net[0].weight.detach().clone()
    trace = kit.fit(model, callback, max_epochs=3)
    assert callback.frozen.equal(before) and not model.net[0].weight.equal(before)
    return trace


@case(ddp=False)
def pruning(kit):
    kit.fit(
        Net(),
        ModelPruning("l1_unstructured", amount=0.3, parameter_names=["weight"], use_lottery_ticket_hypothesis=False),
        max_epochs=2,
    )
    weights = torch.cat([module.weight.flatten() for module in kit.model.net])
    assert (weights == 0).float().mean() >= 0.45


@case(ddp=False)
def tensors_that_appear_late(kit):
    class Late(Net):
        def __init__(self):
            super().__init__(lambda module: sgd(module, 0.05), norm=False)
            self.net[0] = nn.LazyLinear(8)
            self.register_buffer("lowest", torch.tensor(torch.inf))
            self.register_buffer("positions", torch.arange(4).expand(3, -1))
            self.register_buffer("turn", torch.tensor(1j))

        def training_step(self, batch, batch_idx):
            self.lowest = torch.minimum(self.lowest, batch[0].min())
            if not hasattr(self, "first"):
                self.register_buffer("first", batch[0][0].clone())
            return super().training_step(batch, batch_idx)

    kit.fit(Late(), max_epochs=3)
    assert kit.model.lowest < 0 and kit.last.callback_metrics["val"] < 1


@case(ddp=False)
def a_cache_stays_with_its_rank(kit):
    class Caching(Net):
        def training_step(self, batch, batch_idx):
            self.register_buffer("cache", torch.ones(2 + self.global_rank), persistent=False)
            return super().training_step(batch, batch_idx)

    model, trainer = Caching(), kit.trainer()
    model.register_buffer("cache", torch.ones(1), persistent=False)
    trainer.fit(model, loader())
    assert len(model.cache) == 2 + trainer.global_rank
    assert len({tuple(weights) for weights in everyone(model.net[0].weight.flatten().tolist())}) == 1


@case
def compiled_and_channels_last(kit):
    class Quiet(Net):
        def training_step(self, batch):
            return self.loss(batch)

    model = Quiet(norm=False)
    image = nn.Sequential(nn.Unflatten(1, (2, 2, 1)), nn.Conv2d(2, 8, (2, 1)), nn.Flatten())
    model.net[0] = image.to(memory_format=torch.channels_last)
    trace = kit.fit(torch.compile(model, backend="eager"), train=loader(48), val=None)
    assert image[1].weight.is_contiguous(memory_format=torch.channels_last)
    return trace


@case
def large_parameters_and_their_aliases(kit):
    class Wide(Net):
        def __init__(self):
            super().__init__(norm=False)
            self.net.insert(1, nn.Sequential(nn.Linear(8, 2048), nn.Linear(2048, 8)))

        def on_train_end(self):
            self.sizes = [tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in self.state_dict().values()]

    model = Wide()
    alias = model.net[1][0].weight.detach()
    trace = kit.fit(model)
    assert alias.equal(model.net[1][0].weight) and all(model.sizes)
    return {"all": trace, "sync": model.net[1][1].weight[0, :50].tolist()}
