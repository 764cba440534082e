"""The runs of the quality benchmark, by study."""

from __future__ import annotations

from dataclasses import dataclass, replace

HALF_CORE = "a core and half a core"
# Each rank's speed, as a share of the fastest.
COHORTS = {
    "alone": (1.0,),
    "2.5:1": (1.0, 0.4),
    "10:1": (1.0, 0.1),
    "1:1:0.4:0.4": (1.0, 1.0, 0.4, 0.4),
    "eight equal": (1.0,) * 8,
    HALF_CORE: (1.0, 0.5),  # Only for the number of batches: these ranks have the speeds that they have.
}
UNEVEN = ("2.5:1", "1:1:0.4:0.4", "10:1")
LONG = 8000
# The fastest rank's steps in a window of a paced run. By the clock the tuner chooses 40 for the GPT, and 86 for the
# convnet.
WINDOW, TUNED_WINDOW = 50, 40
HARMFUL_RATE = 20


def sleep_for(workload: str, device: str) -> float:
    """Seconds added to a fast rank's step, by the clock. They make up a step that takes hardly any time itself."""
    return 0.008 if workload == "idle" else 0.02 if device == "cuda" else 0.001


@dataclass(frozen=True)
class Run:
    """The fastest rank takes `steps`. `system` is solo, ddp, or a mode, perhaps with "+" and a variant.

    A variant is an outer rule, a wire type, "unguarded", or "samples" for that way to deal.

    A run by the `clock` has default settings, and its steps take that many more seconds. Others go by `ratios`,
    in a `window` of so many of the fastest rank's steps.
    """

    workload: str
    cohort: str
    system: str
    steps: int
    seed: int
    device: str
    rate: float = 1
    clock: float | None = None
    window: int = WINDOW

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
        parts += (f"window{self.window}",) * (self.window != WINDOW)
        return "-".join(map(str, parts)).replace(":", "_").replace(" ", "_")


def _beside_restore(run: Run) -> list[Run]:
    return [run, replace(run, system=f"{run.system}+restore")]


def plan(study: str, pair: Run) -> list[Run]:
    """`pair` is the long run at 2.5:1, from which a study's runs differ."""
    solo, sleep = replace(pair, cohort="alone", system="solo"), sleep_for(pair.workload, pair.device)
    match study, pair.workload:
        case "harm", "finetune":
            return _beside_restore(replace(pair, steps=2500))
        case "clock", "idle" if not pair.seed:
            cohorts = [solo, *(replace(pair, cohort=cohort) for cohort in UNEVEN)]
            return [replace(run, steps=3000, clock=sleep) for run in cohorts]
        case "guard", "perceptron":
            hot = replace(pair, cohort="1:1:0.4:0.4", steps=2500, rate=HARMFUL_RATE)
            return [*_beside_restore(hot), replace(hot, system=f"{hot.system}+unguarded")]
        case _, "finetune" | "perceptron" | "idle":
            return []
        case "long", _:
            alone = [replace(solo, steps=steps) for steps in (LONG, 12_000, 19_000)]
            ddp = [replace(pair, system="ddp", steps=steps) for steps in (4000, 7000)]
            return [*alone, *ddp, *(replace(pair, cohort=cohort) for cohort in UNEVEN)]
        case "window", "gpt":
            return [replace(pair, cohort="1:1:0.4:0.4", window=TUNED_WINDOW)]
        case "eight", _:
            eight = replace(pair, cohort="eight equal", steps=4000 if pair.workload == "gpt" else 3000)
            return [replace(eight, system="ddp"), eight]
        case "short", "gpt":
            return [*(replace(solo, steps=steps) for steps in (1000, 1400, 3000, 4200)), replace(pair, steps=3000)]
        case "harm", _:
            return [*_beside_restore(replace(pair, steps=1000)), *_beside_restore(replace(pair, steps=4000, rate=3))]
        case "clock", _:
            return [*[replace(solo, clock=sleep)] * (not pair.seed), replace(pair, clock=sleep)]
        case "slices", "gpt":
            short = replace(pair, steps=3000, clock=sleep)
            alone = [replace(solo, steps=3000, clock=sleep)] * (not pair.seed)
            return [*alone, short, replace(short, system=f"{pair.system}+samples")]
        case "real", "convnet" if not pair.seed:
            return [replace(pair, cohort=HALF_CORE, clock=0.0), replace(solo, clock=0.0)]
    return []
