"""What a joining rank catches up on, what it is refused for, and pooled batches when ranks come and go."""

import json

import pytest

from tests.faults import runs


class Run(runs.Run):
    @property
    def script(self):
        return [runs.SCRIPT.with_name("tune.py"), json.dumps(self.spec)]

    def host(self, name, **spec):
        common, self.spec = self.spec, self.spec | {"host": name, **spec}
        started, self.spec = self.join(name, 1), common
        return started

    def assert_each_sample_once(self, ranks):
        ends = self.notes("end")
        assert len(ends) == ranks and len({end["model"] for end in ends}) == 1
        assert ends[0]["counts"] == [1] * 1600 and {end["end"] for end in ends} == {200}
        assert {note["validated"] for note in self.notes("validated")} == {40, 90, 140, 190}
        return ends


def test_a_joiner_catches_up_on_its_epoch_and_batch_samplers_follow_the_cohort(processes):
    """Two ranks begin, a third joins in epoch 1 and has a shard in epoch 2, and one dies at the start of epoch 3."""
    run = Run(processes, sampler="ReadsItsRank", hold=1)
    launcher = run.launch(1, "--min-ranks", 2)
    early = run.host("early", dies_at_epoch=3)
    run.trains(launcher, step=55)
    late = run.host("late")
    run.trains(launcher, ranks=3)
    run.let_go()
    assert "is lost" in launcher.succeeds()
    late.succeeds()
    early.fails()
    began = run.notes("began")
    assert [note["began"] for note in began if note["host"] == "late"] == [1, 2, 3]
    assert len({(note["began"], note["word"]) for note in began}) == 4, "a joiner got what was broadcast"
    first, second = run.assert_each_sample_once(ranks=2)
    assert first["rates"] == second["rates"] and first["rates"][:2] == pytest.approx([0.01 / 16, 0.01])
    assert len(first["rates"]) == 3 and first["trainable"] and second["trainable"]
    assert first["begun"] == second["begun"] == [4, 4]


def test_odd_joiners_are_refused_and_a_recovery_file_has_the_list(processes):
    run = Run(processes, sampler="ShufflesUnseedably", hold=0)
    launcher = run.launch(2)
    launcher.says("starting 2 rank(s)")
    odd = run.host("order", disk=1), run.host("scale", scale=100.0)
    odd[0].fails("has other samples than that of the cohort", "Sort the list of files")
    odd[1].fails("hyperparameter scale: 1.0 for the cohort, 100.0", "may_differ=['scale']")
    run.trains(launcher, step=5)
    launcher.sidecar("flodl-agent").kill()
    launcher.fails("the last average is in")
    processes.none_left()
    assert 0 < json.loads((run.folder / "run" / "shutdown.ckpt.meta.json").read_text())["step"] < 50
    run.spec |= {"resume": "run/shutdown.ckpt", "hold": None}
    run.plain(1).succeeds()
    run.assert_each_sample_once(ranks=1)
