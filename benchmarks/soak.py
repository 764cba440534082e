"""Kills a rank again and again, lets it rejoin, and measures the throughput, the pause and the memory."""

from __future__ import annotations

import argparse
import time
from itertools import pairwise
from statistics import median

import psutil

from .launched import Launched, launched

RANKS = 3
STEP = 0.05


def memory(run: Launched) -> tuple[float, float]:
    """MiB of the sidecars together, and of the largest rank."""
    launcher = psutil.Process(run.launcher.process.pid)
    agent = run.launcher.sidecar("flodl-agent")
    sidecars = launcher.memory_info().rss + agent.memory_info().rss
    return sidecars / 2**20, max(rank.memory_info().rss for rank in agent.children()) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--every", type=float, default=60, help="seconds between kills")
    parser.add_argument("--mode", default="cpu_cadence")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()
    devices = ",".join(["cuda:0" if options.device == "cuda" else "cpu"] * RANKS)
    kills = []
    memories = []
    with launched(mib=4, step=STEP, device=options.device, strategy={"mode": options.mode}) as run:
        run.launch("--bind", "127.0.0.1", "--port", 0, "--devices", devices, "--max-restarts", options.kills)
        first = len(run.windows(5))
        started = time.time()
        for _ in range(options.kills):
            time.sleep(options.every / 4)
            memories.append(memory(run))
            # The oldest process, which is rank 0 each time.
            victim = min(
                run.launcher.sidecar("flodl-agent").children(), key=lambda rank: (rank.create_time(), rank.pid)
            )
            victim.kill()
            kills.append((time.time(), victim.pid))
            time.sleep(options.every * 3 / 4)
        rows = run.windows()[first:]
        ended = time.time()
        steps = run.steps()
        events = (run.folder / "run" / "events.jsonl").read_text()
    times = [each for each in steps.values() if len(each) > 1]
    cost = median(later - earlier for each in times for earlier, later in pairwise(each))
    killed_at = {pid: when for when, pid in kills}
    alive = sum(min(killed_at.get(pid, ended), ended) - max(each[0], started) for pid, each in steps.items() if each)
    committed = sum(sum(row["steps"]) for row in rows)
    pauses = [
        max(
            (b - a for each in times for a, b in pairwise(each) if each[0] < when < b and a < when + options.every / 8),
            default=0,
        )
        for when, _ in kills
    ]
    print(
        f"{options.mode}, steps emulated by sleeping: "
        f"{events.count('is lost')} deaths, {events.count('joined the')} rejoins"
    )
    print(f"committed {committed * cost / alive:.1%} of the steps that the living ranks could take")
    print(f"that is {committed * cost / RANKS / (ended - started):.1%} of what {RANKS} ranks that never die could take")
    print(
        f"longest pause of a survivor after a kill: {max(pauses):.2f} s; "
        f"a window lasts {median(row['seconds'] for row in rows):.2f} s"
    )
    print(
        "MiB of the sidecars, and of the largest rank, before each kill:", [(round(a), round(b)) for a, b in memories]
    )


if __name__ == "__main__":
    main()
