"""A loop of one's own with scripted faults: `python -m tests.loop.script JSON`. With "fabric", it uses Fabric."""

import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_flodl import Cohort, Shards
from tests.faults.scripted import EPOCHS, OUT, SAMPLES, SPEC, VALIDATION, DiesWhenSaved, fire, note
from tests.support.counting import Visits, fingerprint, visits

MODE = SPEC.get("mode", "cpu_cadence")
OPTIONS = {"run_dir": "run", **SPEC.get("strategy", {})}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.visits = Visits(SAMPLES, EPOCHS)

    def forward(self, indices, epoch):
        return self.layer(indices[:, None] / SAMPLES).square().mean() + self.visits(indices, epoch)


class Fuse:
    """Kills rank 0 in the script's own save."""

    def __init__(self, cohort):
        self.cohort = cohort
        self.is_armed = False

    def state_dict(self):
        return {"fuse": DiesWhenSaved(self.cohort.step)} if self.is_armed and self.cohort.rank == 0 else {}

    def load_state_dict(self, state):
        pass


def loader():
    if SPEC.get("shards"):
        return DataLoader(Shards(range(0, SAMPLES, 20), lambda first: range(first, first + 20)), 4)
    return DataLoader(range(SAMPLES), 4, shuffle=True, num_workers=SPEC.get("workers", 0))


def evaluate(cohort):
    """Each rank takes a part of the samples."""
    fire("validation", cohort.step)
    seen = torch.zeros(VALIDATION)
    seen[cohort.rank :: cohort.size] = 1
    dist.all_reduce(seen)
    return seen.nonzero().flatten().tolist()


def spans_of(train):
    """One call of `train`, or one for each epoch."""
    data = loader()
    for epochs in [1] * EPOCHS if SPEC.get("by_epoch") else [EPOCHS]:
        yield from train(data, epochs=epochs, every=40)


def run(cohort, train, model, optimizer, backward, save):
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.999)
    scheduler, kept, fuse = cohort.setup(scheduler, {"begun": 0, "ended": []}, Fuse(cohort))
    steps = 0
    noted = 0.0
    for span in spans_of(train):
        kept["begun"] += 1
        for batch in span:
            fire("step", cohort.step)
            if time.time() - noted > 0.05:
                noted = time.time()
                note(step=cohort.step, ranks=cohort.size, rank=cohort.rank)
            steps += 1
            time.sleep(0.25 if SPEC.get("hold") and not (OUT / "go").exists() else 0.005)
            optimizer.zero_grad()
            backward(loss := model(batch.to(cohort.device), span.epoch))
            optimizer.step()
            scheduler.step()
            cohort.log_loss(loss)
        kept["ended"].append(cohort.step)
        note(validated=evaluate(cohort), step=cohort.step, model=fingerprint(model))
        fuse.is_armed = SPEC.get("fuse", False)
        save(Path("last.pt"))
        fuse.is_armed = False
        fire("after save", cohort.step)
    counts = visits(model.state_dict()["visits.rows"])
    rate = optimizer.param_groups[0]["lr"]
    note(end=cohort.step, counts=counts, model=fingerprint(model), steps=steps, lr=rate, kept=kept)


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.01)


def with_cohort():
    cohort = Cohort(MODE, devices=SPEC.get("devices", "auto"), **OPTIONS)
    with nullcontext(cohort.open()) if SPEC.get("flat") else cohort:
        model = Model().to(cohort.device)
        model, optimizer = cohort.setup(model, optimizer_for(model))
        run(cohort, cohort.train, model, optimizer, torch.Tensor.backward, cohort.save)


def with_fabric():
    from lightning.fabric import Fabric

    from lightning_flodl.fabric import ElCheStrategy

    fabric = Fabric(strategy=ElCheStrategy(MODE, **OPTIONS), devices=SPEC.get("devices", "auto"))
    fabric.launch()
    model = Model()
    model, optimizer = fabric.setup(model, optimizer_for(model))

    def save(path):
        fabric.save(path, {"model": model, "optimizer": optimizer})

    run(fabric.strategy.cohort, fabric.strategy.train, model, optimizer, fabric.backward, save)


if __name__ == "__main__":
    (with_fabric if SPEC.get("fabric") else with_cohort)()
