"""Tensors that nobody changes, and those that only seem so."""

import copy
import gc

import lightning as L
import psutil
import pytest
import torch
from torch import nn

from rig.processes import wait_until
from tests.compat.kit import Net, case, everyone, loader


class Layout(L.Callback):
    def on_train_end(self, trainer, module):
        self.names = {spec.name for spec in trainer.strategy.call.model.reducer.layout.tensors}


class OnBackbone(Net):
    def __init__(self, width, optimizers=None):
        super().__init__(optimizers, norm=False)
        self.backbone = nn.Sequential(nn.Linear(4, width, bias=False), nn.Linear(width, 4, bias=False))
        self.backbone.requires_grad_(False)

    def loss(self, batch):
        return super().loss((self.backbone(batch[0]), batch[1]))


@case(ddp=False)
def frozen_tensors_take_no_place(kit):
    model, layout = OnBackbone(301, lambda module: torch.optim.SGD(module.parameters(), 0.01)), Layout()
    model.register_buffer("codes", torch.randint(-99, 99, (2**16 + 5,), dtype=torch.int8))
    model.narrow = nn.Parameter(torch.randn(303).to(torch.float8_e4m3fn), requires_grad=False)
    model.brief = nn.Parameter(torch.randn(305, 7).bfloat16().T, requires_grad=False)
    own = torch.full((307,), float(kit.trainer().global_rank))
    model.differs = nn.Parameter(own, requires_grad=False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    kit.fit(model, layout)
    assert layout.names == {"differs", *(f"net.{name}" for name in model.net.state_dict())}
    assert not model.differs.any()
    for name in ("codes", "narrow", "brief", "backbone.0.weight"):
        assert model.state_dict()[name].float().equal(before[name].float())


@case
def a_frozen_tensor_that_begins_to_change(kit):
    """One is unfrozen inside a window, and one gets a single value through `.data`, which leaves no mark.

    A validation lies between the two. When a tensor thaws, all ranks get one rank's model, which would undo a write
    that another rank had made in the same window.
    """

    class Thaws(OnBackbone):
        def on_train_batch_start(self, batch, batch_idx):
            self.backbone[1].requires_grad_(self.global_step >= 6)
            if self.global_step == 13 and not kit.ddp:
                self.table.data[3] = 1.0 + self.global_rank

    model = Thaws(311, lambda module: torch.optim.SGD(module.parameters(), 0.01))
    model.table = nn.Parameter(torch.zeros(5003), requires_grad=False)
    model.backbone[1].requires_grad_(kit.ddp)  # DDP reduces only what has a gradient when it starts.
    before = model.backbone[1].weight.detach().clone()
    trace = kit.fit(model, val_check_interval=5)
    assert not model.backbone[1].weight.equal(before) and (kit.ddp or model.table[3] >= 1)
    return {"all": trace, "sync": model.backbone[1].weight.flatten().tolist()}


@case(ddp=False)
def a_teacher_that_each_epoch_replaces(kit):
    class Replaces(OnBackbone):
        def on_train_epoch_start(self):
            self.backbone = copy.deepcopy(self.backbone)

        def on_train_batch_start(self, batch, batch_idx):
            self.backbone[0].weight.data.add_(1e-3 * (1 + self.global_rank))

    model = Replaces(317)
    before = model.backbone[0].weight.clone()
    kit.fit(model, max_epochs=3)
    assert (model.backbone[0].weight.cpu() > before).all()


@case(ddp=False)
def shared_memory_is_given_back_when_fit_returns(kit):
    def mapped():
        """The largest shared mapping of this rank and, for rank 0, of the sidecars."""
        processes = [psutil.Process(), *(each for each in psutil.Process().children() if "-c" in each.cmdline())]
        return max(each.size for process in processes for each in process.memory_maps(False) if "memfd" in each.path)

    class Large(Net):
        def on_train_end(self):
            assert mapped() >= self.ballast.nbytes or kit.system.startswith("nccl")

    model = Large()
    model.ballast = nn.Parameter(torch.zeros(2**21))
    gc.disable()
    try:
        kit.fit(model, val=None, max_steps=3)
        wait_until(lambda: mapped() < 2**23, "the memory to be given back", 10)
    finally:
        gc.enable()


@case(ddp=False)
def quantized_tensors_are_left_as_they_are(kit):
    def quantized(scale):
        model = Net(norm=False)
        model.register_buffer("packed", torch.quantize_per_tensor(torch.arange(9.0), scale, 0, torch.qint8))
        return model

    model, trainer = quantized(0.5), kit.trainer(max_epochs=1)
    kit.trace._check = False
    trainer.fit(model, loader())
    assert model.packed.q_scale() == 0.5 and model.packed.dequantize().equal(torch.arange(9.0))
    assert len({tuple(each.tolist()) for each in everyone(model.net[0].bias.detach().cpu())}) == 1
    with pytest.raises(ValueError, match="the quantized tensor packed"):
        kit.trainer().fit(quantized(0.5 + trainer.global_rank), loader())
