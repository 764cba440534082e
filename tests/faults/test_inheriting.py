"""What the survivors take over from a lost rank: its evaluation batches, its logged values and its place as rank 0."""

import csv

import pytest

from rig.processes import ROOT
from tests.faults.inheriting import SAMPLES, VALIDATION
from tests.faults.runs import Run


class Inheriting(Run):
    script = (ROOT / "tests" / "faults" / "inheriting.py",)


def test_the_survivors_take_over(processes):
    run = Inheriting(processes, samples=SAMPLES)
    run.launch(5).fails("was lost")
    assert [note["fault"] for note in run.notes("fault")] == ["on shards", "on shares", "training", "last hooks"]
    validations, epochs = run.notes("validated"), run.notes("trained")
    assert [note["epoch"] for note in validations] == [note["epoch"] for note in epochs] == [0] * 4 + [1] * 3 + [2] * 2
    for note in validations:
        assert note["validated"] == [list(range(size)) for size in VALIDATION]
        assert note["means"] == pytest.approx([(size - 1) / 2 for size in VALIDATION])
    with open(run.folder / "logs" / "version_0" / "metrics.csv") as file:
        assert max(int(row["step"]) for row in csv.DictReader(file) if row["train/samples"]) > 60
    for note in epochs:
        assert note["trained"] == list(range(SAMPLES)) and note["logged"] == pytest.approx([SAMPLES, (SAMPLES - 1) / 2])
    assert {(note["epoch"], note["counted"]) for note in run.notes("counted")} == {(0, 400), (1, 800), (2, 1200)}
    run.assert_saved("collective")  # With the trained weights, although others were swapped in.
