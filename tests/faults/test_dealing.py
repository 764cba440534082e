"""Deaths, joins and resumes where every rank takes every step."""

import json

import pytest

from lightning_flodl.core.options import MODES
from tests.faults.runs import Run

TAKES_TURNS = """
from tests.faults import train

train.Model.on_train_batch_start = lambda self, *_: train.note(turn=self.global_step % 2, at=int(self.global_step))
train.main()
"""


@pytest.mark.parametrize(
    "mode", [pytest.param(mode, marks=[pytest.mark.long] * (mode != "cpu_async")) for mode in MODES]
)
def test_slices_outlive_a_death_and_take_in_a_rank(processes, mode):
    faults = [{"at": "step", "rank": 0, "step": 3, "do": "SIGKILL"}]
    options = {"strategy": {"pacing": {"deal": "samples"}}, "fits": dict.fromkeys("012", 12), "workers": 1}
    run = Run(processes, mode=mode, hold=True, faults=faults, **options)
    launcher = run.launch(2, "--max-restarts", 1)
    launcher.says("joined the cohort")
    run.let_go()
    launcher.succeeds()
    run.assert_fired()
    ends = run.assert_finished(ranks=2, nominal=2)
    assert max(end["steps"] for end in ends) == 150, "the survivor has taken each step once"


@pytest.mark.long
def test_after_a_sign_a_death_saves_and_the_resume_needs_as_many_ranks(processes):
    run = Run(processes, faults=[{"at": "step", "rank": 1, "step": 30, "do": "SIGKILL"}])
    (run.folder / "turns.py").write_text(TAKES_TURNS)
    launch = ("launch", "--bind", "127.0.0.1", "--port", 0, "--run-dir", "run")
    script = ("turns.py", json.dumps(run.spec))
    first = processes.cli(*launch, "--devices", 2, *script)
    first.fails("because the script takes `global_step % 2`", "began with 2 rank(s) and has 1")
    run.assert_fired()
    run.assert_saved("data_loss")
    alone = processes.cli(*launch, "--resume", "run", "--devices", 1, *script)
    alone.fails("began with 2 rank(s) and has 1")
    assert (first.wait(), alone.wait()) == (75, 1)
    before = len(run.notes("turn"))
    processes.cli(*launch, "--resume", "run", "--devices", 2, *script).succeeds()
    run.assert_finished(ranks=2, nominal=2)
    steps = sorted(note["at"] for note in run.notes("turn")[before:])
    assert 20 < steps[0] <= 30 and steps == sorted([*range(steps[0], 150)] * 2)
