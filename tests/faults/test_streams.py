"""Streams when ranks come and go: `Shards` on the real libraries, and streams that stay with their ranks."""

import importlib.util
import json

import pytest

from rig import libraries
from tests.faults import runs
from tests.faults.test_going_on import kill


class Run(runs.Run):
    @property
    def script(self):
        return [runs.SCRIPT.with_name("streaming.py"), json.dumps(self.spec)]

    def counts(self, ranks):
        ends = self.notes("end")
        assert len(ends) == ranks and all(end["counts"] == ends[0]["counts"] for end in ends)
        return ends[0]["counts"]

    def account(self):
        rows = map(json.loads, (self.folder / "run" / "epochs.jsonl").read_text().splitlines())
        return [(row["samples"], row["skipped"]) for row in rows]


RECIPES = """
import sys
from torch.utils.data import DataLoader
from rig import libraries

for library in sys.argv[1:]:
    libraries.write(library, "data", 100, 7)
    loader = DataLoader(libraries.recipe(library), 4, num_workers=2)
    assert sorted(each for batch in loader for each in batch["cls"].tolist()) == list(range(100)), library
"""


def test_the_guides_recipes(processes):
    """litdata is installed apart, by .ci/run."""
    installed = ["datasets", "webdataset", *["litdata"] * bool(importlib.util.find_spec("litdata"))]
    processes.python("-c", RECIPES, *installed, env={"HF_HOME": str(processes.folder / "hf")}).succeeds()


@pytest.mark.parametrize(
    ("library", "mode"),
    [
        ("webdataset", "cpu_async"),
        pytest.param("datasets", "cpu_cadence", marks=pytest.mark.long),
        pytest.param("litdata", "nccl_cadence", marks=pytest.mark.long),
    ],
)
def test_each_sample_once_through_a_kill_a_join_and_a_resume_on_other_ranks(processes, library, mode):
    run = Run(
        processes, stream=library, mode=mode, samples=2560, workers=2, hold=True, sleep=0.0, faults=[kill("step", 0, 4)]
    )
    processes.env["HF_HOME"] = str(run.folder / "hf")
    libraries.write(library, run.folder / "data", 2560, 64)
    launcher = run.launch(2)
    launcher.says("dealt by speed: 64 sources")
    late = run.join("late", 2, "--micro-batch", "none,2")
    launcher.says("is lost")
    run.trains(launcher, ranks=3)
    launcher.until(lambda: {note["rank"] for note in run.notes("ranks") if note["ranks"] == 3} == {0, 1, 2}, "all step")
    processes.cli("stop", run.address).succeeds()
    launcher.fails("asked the run to end")
    late.fails()
    run.assert_fired()
    run.spec |= {"resume": "run/shutdown.ckpt", "hold": False, "faults": []}
    run.plain(1).succeeds()
    assert run.counts(ranks=1) == [1] * 2560 and run.account() == [(2560, 0)]


def test_a_lost_stream_ends_the_run_which_resumes_on_as_many_ranks(processes):
    run = Run(processes, stream="by environment", sleep=0.001, faults=[kill("step", 1, 30)])
    fix = ("Shards", "Resilience(allow_data_loss=True)")
    run.launch(2).fails("are not dealt", "began this epoch as rank 1 is gone", "Resume on 2 ranks", *fix)
    run.assert_fired()
    assert json.loads((run.folder / "run" / "shutdown.ckpt.meta.json").read_text())["reason"] == "data_loss"
    run.spec["resume"] = "run/shutdown.ckpt"
    run.launch(1).fails("in which 2 rank(s) each read a stream of their own, and there are 1 now", *fix)
    run.launch(2).succeeds()
    assert run.counts(ranks=2) == [1] * 1200


def test_with_leave_to_lose_data_the_next_epoch_is_whole_again(processes):
    strategy = {"resilience": {"allow_data_loss": True}}
    run = Run(processes, stream="by environment", epochs=2, faults=[kill("step", 0, 30)], strategy=strategy)
    run.launch(2).succeeds()
    run.assert_fired()
    counts = run.counts(ranks=1)
    assert max(counts) == 1 and counts[1200:] == [1] * 1200
    assert run.account() == [(sum(counts[:1200]), None), (1200, 0)] and sum(counts[:1200]) < 1200


def test_a_joiner_reads_no_sample_that_another_does(processes):
    run = Run(processes, stream="by environment", epochs=2, hold=True)
    launcher = run.launch(1)
    run.trains(launcher)
    late = run.join("late", 1)
    run.spec["stream"] = "cut once"
    run.join("stale", 1).fails("This rank cannot join: the training stream does not ask for the world size")
    run.trains(launcher, ranks=2)
    run.let_go()
    launcher.succeeds()
    late.succeeds()
    assert run.counts(ranks=2) == [1] * 2400 and all(end["steps"] for end in run.notes("end"))
