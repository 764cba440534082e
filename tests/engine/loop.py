"""Trains on the engine from a plain loop, under `launch`. It takes a mode, and the step at which rank 1 dies."""

import json
import math
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_flodl.core.options import Settings
from lightning_flodl.engine.dealing import Dealing
from lightning_flodl.engine.fit.clock import Clock
from lightning_flodl.engine.fit.driver import Driver
from lightning_flodl.engine.fit.epoch import Epoch
from lightning_flodl.engine.lifecycle.job import Job
from lightning_flodl.engine.lifecycle.session import Session
from lightning_flodl.engine.lifecycle.sidecars import from_agent
from lightning_flodl.engine.loaders.dealer import Dealer, Limits
from lightning_flodl.engine.loaders.sampler import CohortSampler
from lightning_flodl.engine.loaders.sources import Dealt
from lightning_flodl.engine.model.model import CohortModel
from lightning_flodl.engine.model.trained import Trained
from lightning_flodl.engine.progress import Extent, FitState, Progress

SAMPLES = 400
BATCH = 4
EPOCHS = 2
RATE = 0.05


def train(settings, module, optimizer, dataset, loss_of):
    session = Session(from_agent(), None, settings.stall_timeout)
    cohort = session.cohort
    state = FitState(number=1)
    job = Job(session, settings, state, "fit", Path("run"))
    job.open(print, is_folder_chosen=False, sampler_seed=0)
    trained = Trained(module, torch.device("cpu"), lambda: [optimizer])
    model = CohortModel(trained, cohort, settings, None, session.far_address)
    model.unify_trained()
    sampler = CohortSampler(DistributedSampler(dataset, cohort.size, cohort.rank), state.basis, pads=True)
    loader = DataLoader(dataset, BATCH, sampler=sampler)
    dealing = Dealing(settings, cohort, print)
    dealer = Dealer(cohort, [(loader, sampler)], state.basis.nominal, Limits())
    source = Dealt([loader])
    for number in range(EPOCHS):
        progress = Progress(**vars(state.basis), epoch=number)
        steps = source.steps = dealer.begin(progress, padded=dealing.pads, resumed=False, strict=True)
        clock = Clock(progress, Extent(len(steps), steps.batches, steps.batches, dealt=True), dealing)
        epoch = Epoch(model, source, clock, Driver())
        while not progress.finished:
            epoch.plan_segment(math.inf)
            for _ in epoch.steps():
                source.begin_batch()
                (batch,) = source.take()
                optimizer.zero_grad()
                loss_of(batch).backward()
                model.starts.before_step(optimizer)
                optimizer.step()
                epoch.windows.stepped()
            epoch.meet(None)
            epoch.close_segment()
        source.end_epoch()
    with job.ending():
        model.close()


def problem():
    """A linear model, its optimizer, and samples that it can fit exactly."""
    torch.manual_seed(0)
    inputs = torch.randn(SAMPLES, 4)
    module = torch.nn.Linear(4, 1)
    return module, torch.optim.SGD(module.parameters(), RATE), inputs, inputs.sum(1, keepdim=True)


def main(mode, fatal_step):
    module, optimizer, inputs, targets = problem()
    rank = int(os.environ["RANK"])
    seen = []

    def loss_of(batch):
        if rank == 1 and len(seen) == int(fatal_step):
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        seen.append(batch.tolist())
        time.sleep(0.002 * (1 + 3 * rank))
        return torch.nn.functional.mse_loss(module(inputs[batch]), targets[batch])

    train(Settings(mode), module, optimizer, range(SAMPLES), loss_of)
    result = {"seen": seen, "weights": module.weight.tolist()[0], "modules": list(sys.modules)}
    Path(f"rank{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
