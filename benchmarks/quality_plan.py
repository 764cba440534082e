"""The runs of the quality benchmark, by study."""

from __future__ import annotations

from dataclasses import dataclass, replace

# Each rank's speed, as a share of the fastest.
COHORTS = {
    "alone": (1.0,),
    "2.5:1": (1.0, 0.4),
    "10:1": (1.0, 0.1),
    "1:1:0.4:0.4": (1.0, 1.0, 0.4, 0.4),
    "eight equal": (1.0,) * 8,
    "GPU and CPU": (1.0, 0.4),  # Only for the number of batches: these ranks have the speeds that they have.
}
UNEVEN = ("2.5:1", "1:1:0.4:0.4", "10:1")
LONG = 8000
# The fastest rank's steps in a window of a paced run: about what the tuner chooses in the runs by the clock.
WINDOW = 50
HARMFUL = {"gpt": (8, 20), "convnet": (6,)}


@dataclass(frozen=True)
class Run:
    """The fastest rank takes `steps`. `system` is solo, ddp, or a mode with an optional "+rule" or "+unguarded".

    A run by the `clock` has default settings, and its steps take that many more seconds. Others go by `ratios`.
    """

    workload: str
    cohort: str
    system: str
    steps: int
    seed: int
    device: str
    rate: float = 1
    clock: float | None = None

    @property
    def speeds(self) -> tuple[float, ...]:
        return COHORTS[self.cohort]

    @property
    def ranks(self) -> int:
        """The GPT has no BatchNorm, so one process with all the ranks' samples in a batch takes DDP's steps."""
        return 1 if (self.system, self.workload) == ("ddp", "gpt") else len(self.speeds)

    @property
    def batches(self) -> int:
        return round(self.steps * (len(self.speeds) if self.system == "ddp" else sum(self.speeds)))

    @property
    def name(self) -> str:
        pace = "paced" if self.clock is None else "clock" if self.clock else "unslowed"
        parts = (self.workload, self.cohort, self.system, self.steps, f"x{self.rate:g}", pace, self.seed)
        return "-".join(map(str, parts)).replace(":", "_").replace(" ", "_")


def _beside_restore(run: Run) -> list[Run]:
    return [run, replace(run, system=f"{run.system}+restore")]


def plan(study: str, pair: Run, sleep: float) -> list[Run]:
    """`pair` is the long run at 2.5:1, from which a study's runs differ."""
    solo = replace(pair, cohort="alone", system="solo")
    match study, pair.workload:
        case "harm", "finetune":
            return _beside_restore(replace(pair, steps=2500))
        case _, "finetune":
            return []
        case "long", _:
            alone = [replace(solo, steps=steps) for steps in (LONG, 12_000, 19_000)]
            ddp = [replace(pair, system="ddp", steps=steps) for steps in (4000, 7000)]
            return [*alone, *ddp, *(replace(pair, cohort=cohort) for cohort in UNEVEN)]
        case "eight", _:
            eight = replace(pair, cohort="eight equal", steps=4000 if pair.workload == "gpt" else 3000)
            return [replace(eight, system="ddp"), eight]
        case "harm", _:
            alone = [replace(solo, steps=steps) for steps in (1000, 1400, 3000, 4200)]
            hot = _beside_restore(replace(pair, steps=4000, rate=3))
            return [*alone, *_beside_restore(replace(pair, steps=1000)), replace(pair, steps=3000), *hot]
        case "guard", _:
            runs = [replace(pair, cohort="1:1:0.4:0.4", steps=3000, rate=rate) for rate in HARMFUL[pair.workload]]
            return [replace(run, system=run.system + rule) for run in runs for rule in ("", "+restore", "+unguarded")]
        case "clock", _:
            others = [] if pair.seed else [solo, *(replace(pair, cohort=cohort) for cohort in UNEVEN[1:])]
            return [replace(run, clock=sleep) for run in (pair, *others)]
        case "real", "gpt" if pair.device == "cuda":
            return [replace(solo, clock=0.0), replace(pair, cohort="GPU and CPU", clock=0.0)]
    return []
