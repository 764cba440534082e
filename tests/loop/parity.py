"""Trains one model under the Trainer, under a Cohort and under Fabric, with fixed shares and the default outer step."""

import lightning as L
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader

from lightning_flodl import Cohort, ElCheStrategy, fabric as for_fabric

EPOCHS = 6
PACING = {"window": 2, "ratios": [2.5, 1]}


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97)


class Module(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self.model)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def with_trainer(mode, device, model, loader):
    strategy = ElCheStrategy(mode, pacing=PACING, parallel_devices=[device] * 2)
    L.Trainer(strategy=strategy, max_epochs=EPOCHS, barebones=True).fit(Module(model), loader)


def with_cohort(mode, device, model, loader):
    with Cohort(mode, pacing=PACING, devices=[device] * 2) as cohort:
        model, optimizer, scheduler = cohort.setup(model, *optimizer_and_scheduler(model))
        for span in cohort.train(loader, epochs=EPOCHS):
            for inputs, targets in span:
                optimizer.zero_grad()
                mse_loss(model(inputs.to(device)), targets.to(device)).backward()
                optimizer.step()
                scheduler.step()


def with_fabric(mode, device, model, loader):
    def train(fabric):
        optimizer, scheduler = optimizer_and_scheduler(model)
        wrapped, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
        wrapped_loader = fabric.setup_dataloaders(loader)
        steps = EPOCHS * fabric.strategy.cohort.steps_per_epoch(wrapped_loader)
        for span in fabric.strategy.train(wrapped_loader, epochs=EPOCHS):
            for inputs, targets in span:
                optimizer.zero_grad()
                with fabric.no_backward_sync(wrapped):
                    fabric.backward(mse_loss(wrapped(inputs), targets))
                optimizer.step()
                scheduler.step()
        assert fabric.strategy.cohort.step == steps
        use_collectives_and_files(fabric, wrapped, optimizer)

    L.Fabric(strategy=for_fabric.ElCheStrategy(mode, pacing=PACING, parallel_devices=[device] * 2)).launch(train)


def use_collectives_and_files(fabric, model, optimizer):
    own = torch.tensor(1.0 + fabric.global_rank)
    assert fabric.all_gather(own).tolist() == [1, 2]
    assert fabric.all_reduce(own).item() == 1.5
    assert fabric.broadcast(fabric.global_rank, src=1) == 1
    fabric.save("fabric.pt", {"model": model, "optimizer": optimizer, "best": 0.5, "note": "kept"})
    with torch.no_grad():
        next(model.parameters()).zero_()
    state = {"model": model, "optimizer": optimizer, "best": None}
    assert fabric.load("fabric.pt", state) == {"note": "kept"}
    assert state["best"] == 0.5


def check(device, make_model, data):
    ends = {}
    modes = ("cpu_cadence", "nccl_cadence")
    for front_end in (with_trainer, with_cohort, with_fabric):
        for mode in modes:
            model = make_model()
            front_end(mode, device, model, DataLoader(data, 4, shuffle=True))
            ends[front_end, mode] = model.cpu().state_dict()
    for (_, mode), end in ends.items():
        torch.testing.assert_close(end, ends[with_trainer, mode], atol=0, rtol=0)
        assert not end["0.weight"].equal(make_model().cpu()[0].weight)
