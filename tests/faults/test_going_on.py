"""Faults that the run survives."""

import csv
import json
import signal

import pytest
import torch

from lightning_flodl.core.options import MODES
from tests.faults.runs import Run


def kill(at, rank, step=0, do="SIGKILL"):
    return {"at": at, "rank": rank, "step": step, "do": do}


@pytest.mark.parametrize("mode", MODES)
def test_deaths_in_a_window_and_in_a_reduce(processes, mode):
    run = Run(processes, mode=mode, faults=[kill("step", 0, 12), kill("reduce", 2, 45)], workers=1)
    output = run.launch(3).succeeds()
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=3)
    assert output.count("is lost: its process was killed by signal 9") == 2
    with open(run.folder / "logs" / "version_0" / "metrics.csv") as file:
        steps = [int(row["step"]) for row in csv.DictReader(file) if row["loss"]]
    assert steps[0] < 10 and steps[-1] == 99, "the new rank 0 goes on with the old one's log"
    assert {path.name for path in (run.folder / "checkpoints").iterdir()} == {
        f"step={25 * n}.ckpt" for n in range(1, 5)
    }


def test_deaths_in_start_up_validation_a_checkpoint_and_the_last_average(processes):
    faults = [kill("setup", 0), kill("validation", 4, 40), kill("checkpoint", 1, 50), kill("last reduce", 3)]
    run = Run(processes, faults=faults, samples=2000, strategy={"pacing": {"align_every": 50}})
    run.launch(5).succeeds()
    run.assert_fired()
    (end,) = run.assert_finished(ranks=1, nominal=5)
    assert sum(note["own"] for note in run.notes("validated") if note["step"] == 40) == 60, "a hook's list was kept"
    for step in (25, 50, 75, 100):
        assert torch.load(run.folder / "checkpoints" / f"step={step}.ckpt", weights_only=True)["global_step"] == step
    assert end["end"] == 100


@pytest.mark.parametrize("mode", ["cpu_cadence", "nccl_cadence"])
def test_a_frozen_rank_and_one_out_of_memory_under_plain_python(processes, mode):
    faults = [kill("reduce", 1, 10, "SIGSTOP"), kill("step", 2, 50, "oom"), kill("validation", 0, 80, "pause")]
    run = Run(
        processes, mode=mode, faults=faults, strategy={"resilience": {"heartbeat_timeout": 2, "stall_timeout": 30}}
    )
    output = run.plain(3).succeeds()
    run.assert_fired()
    run.assert_finished(ranks=1, nominal=3)
    assert "frozen for 2 s" in output and "set micro_batch" in output
    record = json.loads((run.folder / "run" / "shutdown.ckpt.rank1.death.json").read_text())
    assert (record["version"], record["error"]) == (1, "OutOfMemoryError") and "training_step" in record["traceback"]


@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=[pytest.mark.long] * (mode in ("cpu_sync", "nccl_cadence"))) for mode in MODES]
)
def test_a_host_joins_and_another_leaves(processes, mode):
    run = Run(processes, mode=mode, hold=True, samples=1600, epochs=2, strategy={"averaging": {"outer": "slowmo"}})
    run.spec["backbone"] = 0.5
    launcher = run.launch(1, "--min-ranks", 2)
    early = run.join("early", 1)
    run.trains(launcher, ranks=2)
    run.spec |= {"backbone": 0.25 if "cadence" in mode else 0.5, "fits": {"2": 2}}
    late = run.join("late", 1, "--micro-batch", 2)
    run.trains(launcher, ranks=3)
    early.process.send_signal(signal.SIGTERM)
    launcher.says("handed in its work and left")
    run.let_go()
    output = launcher.succeeds()
    late.succeeds()
    assert early.wait() == 128 + signal.SIGTERM and "is lost" not in output
    assert "this host is out of the run, as it was asked" in early.output
    assert all(end["steps"] > 100 for end in run.assert_finished(ranks=2, nominal=2))


def test_an_outer_optimizers_state_outlives_all_ranks_that_began(processes):
    run = Run(processes, hold=True, own_outer=True, faults=[kill("step", 0, 3, "io"), kill("step", 1, 70)])
    launcher = run.launch(2, "--max-restarts", 1)
    launcher.says("joined the cohort")
    run.let_go()
    launcher.succeeds()
    run.assert_fired()
    counts = {}
    for note in run.notes("outer_steps"):
        counts.setdefault(note["pid"], []).append(note["outer_steps"])
    first, second, joiner = sorted(counts.values(), key=lambda steps: (steps[0], len(steps)))[:3]
    assert first[0] == second[0] == 1 and joiner[0] == first[-1] + 1 and joiner[0] in second
    saved = torch.load(run.folder / "checkpoints" / "step=150.ckpt", weights_only=True)["elche"]["outer_optimizer"]
    assert saved["state_dict"]["state"][0]["steps"] == max(map(max, counts.values()))


def test_a_crashed_rank_is_restarted(processes):
    run = Run(processes, hold=True, faults=[kill("step", 0, 3, "io")])
    launcher = run.launch(2, "--max-restarts", 1)
    launcher.says("joined the cohort")
    run.let_go()
    launcher.succeeds()
    run.assert_fired()
    run.assert_finished(ranks=2, nominal=2)


def test_the_launchers_own_agent_is_killed(processes):
    """Rank 0 moves to another host, whose checkpoints are copied to the coordinator."""
    run = Run(processes, hold=True)
    launcher = run.launch(1, "--min-ranks", 2)
    other = run.join("other", 1)
    run.trains(launcher, ranks=2)
    launcher.sidecar("flodl-agent").kill()
    launcher.says("the link to its host ended")
    run.let_go()
    launcher.succeeds()
    other.succeeds()
    run.assert_finished(ranks=1, nominal=2)
    assert torch.load(run.folder / "run" / "checkpoints" / "step=150.ckpt", weights_only=True)["global_step"] == 150


def test_a_joiner_that_differs_is_turned_away(processes):
    run = Run(processes, hold=True)
    launcher = run.launch(1)
    run.trains(launcher)
    run.spec["ballast"] = 7
    run.join("odd", 1).fails("a joining rank on odd differs from the cohort", "tensor ballast: missing")
    run.let_go()
    launcher.succeeds()
    run.assert_finished(ranks=1, nominal=1)


OLD_CARD = """
from lightning_flodl.engine.lifecycle import devices
from tests.faults import train

devices.problem_with = lambda device: "This card needs another build." if train.FIRST_RANK == 0 else ""
train.main()
"""


def test_a_card_that_torch_cannot_drive_does_not_end_the_run(processes):
    run = Run(processes, samples=160)
    (run.folder / "old_card.py").write_text(OLD_CARD)
    options = ("--bind", "127.0.0.1", "--port", 0, "--devices", 2, "--max-restarts", 3)
    output = processes.cli("launch", *options, "old_card.py", run.script[1]).succeeds()
    assert "This card needs another build." in output
    assert len(run.notes("arguments")) == 2, "it was started again"
    assert [end["counts"] for end in run.notes("end")] == [[1] * 160]
