"""What the compatibility cases are built from. A case runs on every rank, under DDP or one of our modes."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_flodl import ElCheStrategy
from tests.support.counting import Visits, fingerprint, visits

CASES = {}
ON_GPU = os.environ.get("FLODL_TEST_DEVICE") == "cuda"


def case(function=None, *, ddp=True):
    """Register a case. What it returns must equal what it returns under DDP, unless DDP cannot run it."""
    if function is None:
        return lambda function: case(function, ddp=ddp)
    function.ddp = ddp
    CASES[function.__name__] = function
    return function


def dataset(size=83):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x.sum(1, keepdim=True), torch.arange(size))


def loader(size=83, batch_size=4, **options):
    return DataLoader(dataset(size), batch_size, **options)


def lag(rank):
    """Every rank but one is slow. Rank 0 is the fast one in a cohort of two, and a slow one in a larger."""
    time.sleep(0.004 * (rank != (torch.distributed.get_world_size() > 2)))


class Net(L.LightningModule):
    def __init__(self, optimizers=None, norm=True):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Tanh(), nn.Linear(8, 1))
        self.make_optimizers = optimizers or sgd

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        lag(self.global_rank)
        loss = self.loss(batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizers(self)


class Counting(Net):
    def __init__(self, samples=83, epochs=1, optimizers=None):
        super().__init__(optimizers, norm=False)
        self.visits = Visits(samples, epochs)

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.visits(batch[2], self.current_epoch)

    @property
    def counts(self):
        return visits(self.visits.rows)


def sgd(module, lr=0.01, **options):
    return torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr, **options)


def scheduled(make, **config):
    def optimizers(module):
        optimizer = sgd(module)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer, module), **config}}

    return optimizers


class Trace(L.Callback):
    """Notes the clock and the learning rate where DDP's must match, and checks promise 2 there."""

    def __init__(self, check):
        self.events, self.prints, self.reports = [], [], []
        self._check, self._step = check, 0

    def _note(self, what, trainer, module):
        rates = [round(group["lr"], 10) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        self.events.append([what, trainer.current_epoch, trainer.global_step, rates])
        if self._check and not trainer.sanity_checking:
            self.prints.append(fingerprint(module))

    def on_train_batch_start(self, trainer, module, *_):
        assert trainer.global_step >= self._step, "the clock went back"
        self._step = trainer.global_step

    def on_validation_start(self, trainer, module):
        self._note("validation", trainer, module)

    def on_train_epoch_end(self, trainer, module):
        self._note("epoch", trainer, module)

    def on_fit_end(self, trainer, module):
        self._step = 0
        self._note("end", trainer, module)

    def on_window_end(self, trainer, module, report):
        self.reports.append(report)


class StopWhen(L.Callback):
    """Ends a fit once it has shown what a case waits for, however fast or slow the machine is."""

    def __init__(self, condition):
        self._condition = condition

    def on_train_batch_end(self, trainer, *_):
        if self._condition():
            trainer.should_stop = True


def everyone(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


@dataclass
class Kit:
    system: str
    ranks: int
    folder: Path

    @property
    def ddp(self):
        return self.system == "ddp"

    @property
    def windowed(self):
        return not self.ddp and not self.system.endswith("_sync")

    def strategy(self, **options):
        shared = {"parallel_devices": [torch.device("cuda", 0)] * self.ranks} if ON_GPU else {}
        if self.ddp:
            return L.pytorch.strategies.DDPStrategy(find_unused_parameters=True, process_group_backend="gloo", **shared)
        return ElCheStrategy(self.system, **options, **shared)

    def uneven(self, **more):
        """Options that make rank 0 take three steps to each other rank's one, whatever the machine's load."""
        return {"pacing": {"window": 2, "ratios": [3] + [1] * (self.ranks - 1), **more} if self.windowed else more}

    def trainer(self, *callbacks, elche=None, **options):
        self.trace = Trace(check=not self.ddp)
        defaults = {
            "accelerator": "cuda" if ON_GPU else "cpu",
            "devices": 1 if ON_GPU else self.ranks,
            "default_root_dir": self.folder,
            "logger": False,
            "enable_checkpointing": any(isinstance(each, L.pytorch.callbacks.ModelCheckpoint) for each in callbacks),
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "max_epochs": 2,
        }
        options.setdefault("strategy", self.strategy(**elche or {}))
        return L.Trainer(callbacks=[self.trace, *callbacks], **defaults | options)

    def fit(self, model=None, *callbacks, train=None, val=True, ckpt_path=None, **options):
        """Returns the trace, once all ranks have agreed on it."""
        self.model, self.last = Net() if model is None else model, self.trainer(*callbacks, **options)
        val = loader(21) if val is True else val
        self.last.fit(self.model, loader(shuffle=True) if train is None else train, val, ckpt_path=ckpt_path)
        return self.agreed()

    def agreed(self):
        traces = everyone((self.trace.events, self.trace.prints))
        assert all(trace == traces[0] for trace in traces), f"the ranks differ: {traces}"
        return self.trace.events

    def checkpoints(self):
        everyone(None)
        return sorted(path.name for path in self.folder.rglob("*.ckpt"))

    def assert_once(self, counts, total=None):
        """The sync modes keep DDP's padding, and so repeat fewer samples than there are ranks, per epoch."""
        assert sum(map(bool, counts)) == (len(counts) if total is None else total), counts
        assert counts.count(2) <= (0 if self.windowed else 2 * (self.ranks - 1)), counts
