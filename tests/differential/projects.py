"""What a seed stands for. It is plain data, so a difference can be shown with its project."""

import random
from dataclasses import dataclass, replace

from lightning_flodl.core.options import MODES

RANKS = (2, 3, 2, 3, 2, 3, 2, 3, 4, 1)
# These are sharded by the script itself.
SHARDED = ("distributed", "stream")
SAMPLERS = ("sequential", "shuffle", "subset", "by epoch", "repeats", "batches", "buckets", *SHARDED)
# What a module does in an evaluation. All but the first can tell which rank has which sample.
HABITS = ("logs", "gathers", "keeps outputs", "reads the sampler")
# From this seed on, a project has code that counts steps, and a way to deal.
FIRST_COUNTING = 1000
# The first three ask for no equal steps.
COUNTINGS = ("round hook", "warm-up", "hand scheduler", "turns", "own counter")
# What `deal="samples"` can cut.
CUTTABLE = ("sequential", "shuffle", "subset", "by epoch", "repeats", "batches", "distributed")


@dataclass(frozen=True)
class Data:
    samples: int
    batch_size: int
    sampler: str
    drop_last: bool
    workers: int


@dataclass(frozen=True)
class Project:
    seed: int
    ranks: int
    mode: str
    ratios: list[int] | None
    calls: list[str]
    train: Data
    evaluate: list[Data]
    habit: str
    manual: bool
    checkpoints: dict | None
    stop_after: int | None
    trainer: dict
    deal: str = "auto"
    counting: str | None = None

    @property
    def is_in_step(self):
        return self.deal in ("equal", "samples") or self.mode.endswith("_sync")


def _data(pick, samplers, least):
    samples = pick(range(least, 80) if pick(range(6)) else range(1, 8))
    workers = int(not pick(range(16)))
    return Data(samples, pick((1, 2, 3, 4, 4, 7)), pick(samplers), samples >= least and not pick(range(4)), workers)


def project(seed):
    plain = _plain_project(seed)
    if seed < FIRST_COUNTING:
        return plain
    pick = random.Random(f"{seed} counts").choice
    deal, ratios = pick(("auto", "equal", "samples")), [pick((1, 2, 3)) for _ in range(plain.ranks)]
    train = replace(plain.train, samples=plain.train.samples * 2)
    if deal != "equal" and train.sampler not in CUTTABLE:
        train = replace(train, sampler="shuffle")
    return replace(plain, deal=deal, counting=pick(COUNTINGS), train=train, ratios=pick((ratios, ratios, None)))


def _plain_project(seed):
    source = random.Random(seed)
    pick, ranks = source.choice, RANKS[seed % len(RANKS)]

    def sometimes(*values):
        return pick(values) if source.random() < 0.3 else None

    train, manual = _data(pick, ("shuffle", "shuffle", *SAMPLERS), 30), not pick(range(6))
    evaluate = [_data(pick, ("sequential",) * 10 + SAMPLERS, 10) for _ in range(pick((0, 1, 1, 1, 1, 2)))]
    others = source.sample(("validate", "test", "predict"), pick(range(4))) if evaluate else []
    calls = ["fit", *others]
    if sometimes(True):
        source.shuffle(calls)
    # Lightning refuses a fraction that leaves no batch, and a fraction of a loader with no length.
    half = (0.5,) * (train.samples >= 30 and train.sampler != "stream")
    trainer = {
        "max_epochs": pick((1, 2, 3, 3)),
        "max_steps": sometimes(1, 3, 5, 8, 13),
        "accumulate_grad_batches": None if manual else sometimes(2, 3, 5),
        "limit_train_batches": sometimes(2, 3, 6, *half),
        "val_check_interval": sometimes(1, 2, *half),
        "check_val_every_n_epoch": sometimes(1, 2),
        "num_sanity_val_steps": pick((0, 0, 2, -1)),
        "reload_dataloaders_every_n_epochs": sometimes(1, 2),
        **{f"limit_{stage}_batches": sometimes(1, 2, 5) for stage in ("val", "test", "predict")},
    }
    # Lightning never validates if a stream ends before its limit, and drops the gradients accumulated at its end.
    if train.sampler == "stream" and train.samples // ranks // train.batch_size < (trainer["limit_train_batches"] or 0):
        trainer["limit_train_batches"] = None
    return Project(
        seed=seed,
        ranks=ranks,
        mode=pick((*MODES, "cpu_cadence", "cpu_cadence", "cpu_async")),
        ratios=[pick((1, 2, 4)) for _ in range(ranks)] if pick((True, False)) else None,
        calls=calls,
        train=train,
        evaluate=evaluate,
        habit=pick(("logs", "logs", *HABITS)),
        manual=manual,
        checkpoints=sometimes({}, {"every_n_train_steps": 3}, {"save_last": True, "save_on_train_epoch_end": True}),
        stop_after=sometimes(1, None),
        trainer={name: value for name, value in trainer.items() if value is not None},
    )
