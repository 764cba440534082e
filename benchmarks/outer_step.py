"""What the outer step costs a rank, in training steps of the same model on the same device.

In the cpu modes the average and the start lie in the host's memory, and in the nccl modes on the device.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch

from lightning_flodl.core.averaging.extrapolation import Strength
from lightning_flodl.core.averaging.layout import TRAINED, lay_out
from lightning_flodl.core.averaging.outer import Lead
from lightning_flodl.rank.matrices import hidden_matrices
from lightning_flodl.rank.start import Start
from lightning_flodl.rank.tensors import describe, views_of

from . import harness
from .played_rank import optimizers_and_rates
from .workloads import WORKLOADS


def seconds_of(work: Callable[[], object], device: str, repeats: int) -> float:
    """The repeats follow each other without a wait for the device, as a rank's steps do."""
    times = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append((time.perf_counter() - began) / repeats)
    return median(times[1:])


def measure(name: str, device: str) -> str:
    workload = WORKLOADS[name]
    model = workload.model(1).to(device)
    model.configure_model()
    optimizers, _ = optimizers_and_rates(model, 100)
    batch = [column.to(device) for column in workload.data()[0][: workload.batch]]
    matrices = hidden_matrices(model, optimizers)
    layout = lay_out([spec for spec in describe(model, None) if spec.kind == TRAINED], momentum=False)
    lead = Lead(0.0, 0.5, Strength().flatten, (-100.0, -100.0) * len(layout.tensors))

    def train() -> None:
        model.zero_grad()
        model.loss(batch).backward()
        for optimizer in optimizers:
            optimizer.step()

    def outer_step_seconds(memory: str) -> float:
        flats = [torch.randn(layout.nbytes // 4, device=memory).view(torch.uint8) for _ in range(3)]
        flats = [flat.pin_memory() if memory != device else flat for flat in flats]
        start = Start(layout, flats[0], torch.device(device))
        lasts, averages = (views_of(flat, layout) for flat in flats[1:])
        return seconds_of(lambda: start.advance(lead, matrices, lasts, averages), device, 1)

    step = seconds_of(train, device, 5)
    costs = [f"{outer_step_seconds(memory) / step:.1f} from {memory} memory" for memory in sorted({"cpu", device})]
    return f"{name}: a step takes {1000 * step:.1f} ms, and the outer step as long as so many: {', '.join(costs)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="*", default=["gpt", "convnet"], choices=WORKLOADS)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    options = parser.parse_args()
    harness.hush()
    torch.set_num_threads(1)
    for name in options.workloads:
        print(measure(name, options.device), flush=True)


if __name__ == "__main__":
    main()
