"""The ranks' side of the quality benchmark."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L

from lightning_flodl.wire.quantize import BITS

from . import harness
from .pace import Neighbour, Slowed
from .quality_plan import Run
from .workloads import WORKLOADS

VALIDATIONS = 4


def _options(run: Run) -> dict[str, Any]:
    options: dict[str, Any] = {"averaging": {"wire_dtype": run.variant} if run.variant in BITS else {}}
    if run.variant == "samples":
        options["pacing"] = {"deal": run.variant}
    elif run.clock is None:
        options["pacing"] = {"ratios": run.speeds, "window": round(run.window * min(run.speeds))}
    return options


def measure(run: Run) -> dict[str, Any]:
    L.seed_everything(run.seed, verbose=False)
    workload = WORKLOADS[run.workload]
    steps = run.batches // len(run.speeds)
    pace = Slowed(run.clock or 0.0, 1 / run.speeds[harness.rank()] if run.clock else 1.0, workload.batch)
    limits = {"max_steps": steps, "max_epochs": -1, "num_sanity_val_steps": 0}
    limits |= {"val_check_interval": -(-steps // VALIDATIONS), "check_val_every_n_epoch": None}
    limits["max_steps"] = limits["val_check_interval"] * VALIDATIONS
    system = run.system.partition("+")[0]
    trainer = harness.trainer(
        system, run.device, pace, *[Neighbour()] * (run.clock == 0), elche=_options(run), **limits
    )
    trainer.fit(workload.model(run.rate), *workload.loaders())
    result = {"loss": trainer.callback_metrics["loss"].item(), "seconds": pace.seconds}
    if reports := pace.reports:
        result["steps"] = [sum(each) for each in zip(*(report.steps for report in reports), strict=True)]
        computed = map(sum, zip(*(report.compute_seconds for report in reports), strict=True))
        result["step"] = [seconds / steps for seconds, steps in zip(computed, result["steps"], strict=True)]
        waited = map(sum, zip(*(report.wait_seconds for report in reports), strict=True))
        result["waited"] = list(waited)
        result["reduce"] = median(report.reduce_seconds for report in reports)
        result["window"] = median(max(report.steps) for report in reports)
        result["divergence"] = median(max(report.divergence) for report in reports)
        result["guarded"] = sum(report.backed_off > 0 for report in reports) / len(reports)
    else:
        result["solo_step"] = pace.usual_step
    return result


def store(run: Run, result: dict[str, Any], out: str) -> None:
    (Path(out) / f"{run.name}.json").write_text(json.dumps({"run": asdict(run), "result": result}))
    print(f"{run.name}: loss {result['loss']:.4f} in {result['seconds']:.0f} s", flush=True)


def measure_and_store(run: dict[str, Any], out: str) -> None:
    result = measure(Run(**run))
    if harness.rank() == 0:
        store(Run(**run), result, out)
