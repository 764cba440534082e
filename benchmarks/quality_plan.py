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
# The fastest rank's steps in a window of a run that does not go by the clock.
WINDOW = 50
# The tuner keeps the windows of a larger cohort shorter.
WINDOW_OF_FOUR = 25
HARMFUL_RATE = 20
# The fast rank's steps for the workloads that only show that the outer step does no harm.
HARM_STEPS = {"resnet20": 4000, "resnet18": 2500, "muon": 3000, "tables": 4000, "gan": 6000}
FINE_TUNE_STEPS = 400
PLAYED = ("alone", "long", "short", "control", "harm", "eight", "constant", "guard")
STUDIES = (*PLAYED, "paced", "clock", "real", "slices")


def sleep_for(device: str) -> float:
    """Seconds added to a fast rank's step, by the clock. They make up a step that takes hardly any time itself."""
    return 0.02 if device == "cuda" else 0.001


@dataclass(frozen=True)
class Run:
    """The fastest rank takes `steps`. `system` is solo, ddp, or a mode, perhaps with "+" and a variant.

    A run that is `played` has no Trainer and no processes. Its variant may be "0.3.0" for that release's outer step,
    "control" for one rank with the outer step of a pair, or "unguarded". Its averages come the share `late` of a window
    late, and unless it `decays` its rate stays at its peak. The variant of another run is a wire type, or "samples".

    A run by the `clock` has default settings, and its steps take that many more seconds. Others have fixed shares,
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
    played: bool = False
    late: float = 0.0
    decays: bool = True

    @property
    def speeds(self) -> tuple[float, ...]:
        return COHORTS[self.cohort]

    @property
    def variant(self) -> str:
        return self.system.partition("+")[2]

    @property
    def batches(self) -> int:
        return round(self.steps * (len(self.speeds) if self.system == "ddp" else sum(self.speeds)))

    @property
    def how(self) -> str:
        if self.clock is not None:
            return "by the clock" if self.clock else "unslowed"
        notes = ["played" if self.played else "paced"]
        notes += [f"windows of {self.window}"] * (self.window != WINDOW)
        notes += [f"{self.late:g} late"] * bool(self.late)
        notes += ["constant rate"] * (not self.decays)
        return ", ".join(notes)

    @property
    def name(self) -> str:
        parts = (self.workload, self.cohort, self.system, self.steps, f"x{self.rate:g}", self.how, self.seed)
        return "-".join(map(str, parts)).replace(":", "_").replace(", ", "-").replace(" ", "_")


def _beside_last_release(run: Run) -> list[Run]:
    return [run, replace(run, system=f"{run.system}+0.3.0")]


def _beside_ddp(run: Run) -> list[Run]:
    """DDP gets as many samples."""
    return [run, replace(run, system="ddp", steps=run.batches // len(run.speeds))]


def plan(study: str, pair: Run) -> list[Run]:
    """`pair` is the long run at 2.5:1, played, from which a study's runs differ."""
    solo = replace(pair, cohort="alone", system="solo")
    control = replace(solo, system=f"{pair.system}+control")
    by_clock = {"played": False, "clock": sleep_for(pair.device)}
    match study, pair.workload:
        case "alone", "gpt" | "convnet":
            lengths = (LONG, 14_000, 24_000) + (1000, 1400, 3000, 5000) * (pair.workload == "gpt")
            ddp = [replace(pair, system="ddp", steps=steps) for steps in (5000, 9000)]
            return [*(replace(solo, steps=steps) for steps in lengths), *ddp]
        case "alone", "large_gpt":
            return [*[replace(solo, steps=4000)] * (not pair.seed), replace(solo, steps=6500)]
        case "long", "gpt" | "convnet":
            four = replace(pair, cohort="1:1:0.4:0.4", window=WINDOW_OF_FOUR)
            return [*_beside_last_release(pair), four, replace(pair, cohort="10:1")]
        case "short", "gpt":
            return [*_beside_last_release(replace(pair, steps=1000)), replace(pair, steps=3000)]
        case "control", "gpt" | "convnet":
            return [control]
        case "control", "large_gpt" if not pair.seed:
            return [replace(control, steps=4000)]
        case "harm", "gpt" | "convnet":
            return _beside_last_release(replace(pair, steps=4000, rate=3))
        case "harm", "distilgpt2" | "lora":
            run, peer = _beside_last_release(replace(pair, steps=FINE_TUNE_STEPS))
            return [run, peer, replace(peer, steps=3 * FINE_TUNE_STEPS // 2)]
        case "harm", workload if workload in HARM_STEPS:
            return _beside_last_release(replace(pair, steps=HARM_STEPS[workload]))
        case "eight", "gpt" | "convnet":
            eight = replace(pair, cohort="eight equal", steps=2500)
            return [*_beside_ddp(eight), _beside_last_release(eight)[1]]
        case "constant", "gpt" | "convnet":
            constant = replace(pair, steps=4000, decays=False)
            return [*_beside_ddp(constant), *_beside_ddp(replace(constant, cohort=UNEVEN[1], steps=2500))]
        case "guard", "perceptron":
            hot = replace(pair, cohort="1:1:0.4:0.4", steps=2500, rate=HARMFUL_RATE)
            return [*_beside_last_release(hot), replace(hot, system=f"{hot.system}+unguarded")]
        case "paced", "large_gpt":
            return [replace(pair, steps=4000, played=False)]
        case "clock", "gpt" | "convnet":
            return [*[replace(solo, **by_clock)] * (not pair.seed), replace(pair, **by_clock)]
        case "slices", "gpt":
            short = replace(pair, steps=3000, **by_clock)
            alone = [replace(solo, steps=3000, **by_clock)] * (not pair.seed)
            return [*alone, short, replace(short, system=f"{pair.system}+samples")]
        case "real", "convnet" if not pair.seed:
            unslowed = {"played": False, "clock": 0.0}
            return [replace(pair, cohort=HALF_CORE, **unslowed), replace(solo, **unslowed)]
    return []
