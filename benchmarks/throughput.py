"""Steps per second as a share of the ranks' summed solo throughput, and the cost of our loop with one rank."""

from __future__ import annotations

import argparse
import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from . import harness
from .pace import Pace, Recording, calibrate

SYSTEMS = ("ddp", "cpu_sync", "nccl_sync", "cpu_cadence", "nccl_cadence", "cpu_async")
PARTS = ("uneven", "equal", "windows", "hook", "adaptation", "one")


class Model(L.LightningModule):
    def __init__(self, resnet: bool = False) -> None:
        super().__init__()
        if resnet:
            from torchvision.models import resnet50
        self.net = resnet50() if resnet else nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 64))
        self.shape = (64, 3, 224, 224) if resnet else (8, 64)

    def training_step(self, batch: Any) -> torch.Tensor:
        return self.net(torch.randn(self.shape, device=self.device)).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


def fit(
    system: str, device: str, steps: int, sleep: Any, resnet: bool = False, kind: type[Pace] = Pace, **pacing: int
) -> Pace:
    pace = kind(sleep)
    harness.trainer(system, device, pace, max_steps=steps, elche={"pacing": pacing}).fit(
        Model(resnet), DataLoader(range(2 * steps))
    )
    return pace


def cohort(device: str, slowdown: float, steps: int) -> list[str]:
    """The fast rank's step lasts about 10 ms. A shared machine drifts, so each system runs between two solo runs."""

    def solo(sleep: float) -> Pace:
        return fit("solo", device, round(2 / max(sleep, 0.01)), lambda _: sleep)

    sleep, after, _ = calibrate(solo, 0.008, slowdown if harness.rank() else 1)
    lines = []
    ddp = 0.0
    for system in SYSTEMS:
        count = steps if "cadence" in system or "async" in system else steps // 6
        rate = 2 * count / fit(system, device, count, lambda _: sleep).seconds
        before = after
        after = 1 / solo(sleep).step
        ddp = ddp or rate
        speeds = harness.everyone((before + after) / 2)
        lines.append(f"{system:13} {rate / sum(speeds):6.1%} of summed solo, {ddp / rate:.2f} of DDP's time")
    return [f"steps of {' and '.join(f'{1000 / speed:.1f}' for speed in speeds)} ms", *lines]


def windows(device: str, steps: int) -> list[str]:
    """What the averages cost at 2.5:1, found by making them rarer."""
    sleep = 0.024 if harness.rank() else 0.009

    def solo() -> float:
        return 1 / fit("solo", device, round(2 / sleep), lambda _: sleep).step

    solo()  # Warm-up.
    after = solo()
    lines = []
    for window in (None, 80, 320):
        # With no ratios, the first of the long windows would give both ranks the same steps.
        pacing: dict[str, Any] = {"window": window, "ratios": [2.5, 1]} if window else {}
        rate = 2 * steps / fit("cpu_cadence", device, steps, lambda _: sleep, **pacing).seconds
        before = after
        after = solo()
        name = f"windows of {window} slow steps" if window else "tuned windows"
        lines.append(f"{name}: {rate / sum(harness.everyone((before + after) / 2)):.1%} of summed solo")
    return lines


def hooked(device: str, prints: bool, window: int | None) -> float:
    class Printing(Pace):
        def on_train_batch_end(self, trainer: L.Trainer, *_: Any) -> None:
            if prints and trainer.global_step % 50 == 0:
                print(trainer.global_step, file=io.StringIO())

    pacing = {"window": window} if window else {}
    return fit(
        "cpu_cadence", device, 1400, lambda _: 0.024 if harness.rank() else 0.008, kind=Printing, **pacing
    ).seconds


def hook(device: str) -> list[str]:
    """The runs with and without the hook go on at once, so that the machine's drift hits both."""
    lines = []
    for name, window in (("tuned windows", None), ("windows of 500 and 200 steps", 200)):
        with ThreadPoolExecutor() as pool:
            run = partial(harness.on_ranks, "benchmarks.throughput:hooked", 2, device)
            plain, waiting = pool.map(run, (False, True), (window, window))
        lines.append(f"a hook that prints at every 50th step, {name}: {plain / waiting:.1%} of the throughput without")
    return lines


def adaptation(device: str) -> list[str]:
    """Rank 1 turns four times slower halfway."""
    reports = fit(
        "cpu_cadence", device, 500, lambda done: 0.0385 if harness.rank() and done > 0.5 else 0.0085, kind=Recording
    ).reports
    slow = next(i for i, r in enumerate(reports) if r.global_step > 250 and r.compute_seconds[1] > 0.015 * r.steps[1])
    return [
        "steps per window, from the one in which rank 1 slows fourfold:",
        str([r.steps for r in reports[slow : slow + 6]]),
    ]


def one_rank(device: str, resnet: bool) -> list[str]:
    steps, sleep = (150, 0.0) if resnet else (300, 0.0085)
    fit("solo", device, 20, lambda _: sleep, resnet)
    pairs = [
        [fit(system, device, steps, lambda _: sleep, resnet).seconds for system in ("solo", "cpu_cadence")]
        for _ in range(3)
    ]
    bare = [[fit(system, device, 1000, lambda _: 0).seconds for system in ("solo", "cpu_cadence")] for _ in range(3)]
    plain, ours = (min(column) for column in zip(*bare, strict=True))
    return [
        f"one rank, {'ResNet-50' if resnet else '10 ms steps'}: "
        f"{median(a / b for a, b in pairs):.1%} of a plain Trainer; {steps} steps took "
        + ", ".join(f"{b:.2f} s against {a:.2f}" for a, b in pairs),
        f"a step with no work to speak of: {plain:.3f} ms plain, {ours:.3f} ms under El Che",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--steps", type=int, default=1200, help="per rank; a sixth of that in lockstep")
    parser.add_argument("--parts", nargs="*", default=PARTS, choices=PARTS)
    options = parser.parse_args()
    parts = {
        "uneven": ("cohort", 2, options.device, 2.5, options.steps),
        "equal": ("cohort", 2, options.device, 1, options.steps),
        "windows": ("windows", 2, options.device, options.steps),
        "adaptation": ("adaptation", 2, options.device),
        "one": ("one_rank", 1, options.device, options.device == "cuda"),
    }
    print("Slowness is emulated, by sleeping.")
    for part in options.parts:
        name, *arguments = parts.get(part, (part,))
        lines = harness.on_ranks(f"benchmarks.throughput:{name}", *arguments) if arguments else hook(options.device)
        print("\n".join(lines), flush=True)


if __name__ == "__main__":
    main()
