"""What survives of a lost rank's torchmetrics. Two ranks take turns in this process, and the coordinator is played."""

import pickle
import random
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torchmetrics import CatMetric, MetricCollection, PearsonCorrCoef, SumMetric
from torchmetrics.wrappers import MultioutputWrapper

from lightning_flodl.engine.overrides import Overrides
from lightning_flodl.plugin.fit import metric_copies
from lightning_flodl.plugin.fit.metric_backups import MetricBackups
from lightning_flodl.plugin.fit.metric_copies import MOST_BYTES, rebuild
from lightning_flodl.plugin.patches.script import metric_lives
from lightning_flodl.plugin.patches.script.metric_search import find_metrics
from lightning_flodl.plugin.patches.trainer import metric_sync
from lightning_flodl.plugin.patches.trainer.piece_metrics import copy_without_graph

GLOBAL = SumMetric()


def synced(kind=SumMetric):
    return kind(distributed_available_fn=lambda: True)


class Rank:
    """`kept` is what the coordinator holds for it."""

    def __init__(self, module, overrides):
        self.module, self.window, self.kept = module, 0, None
        self.link = SimpleNamespace(backups=[])
        trainer = SimpleNamespace(lightning_module=module, callbacks=[])
        loop = SimpleNamespace(trainer=trainer, results=None, callbacks=SimpleNamespace(overrides=overrides))
        metric_sync.sync_metrics_with(overrides, lambda part: [part])
        self.backups = MetricBackups.of_fit(loop, SimpleNamespace(link=self.link, member=1, size=2, leads=True))

    def report(self):
        self.window += 1
        backup = self.backups.take(self.window, stepped=True).pack(epoch=0)
        earlier = self.kept.pieces if self.kept and not backup.anew else ()
        self.kept = replace(backup, pieces=earlier + backup.pieces)
        return backup


@contextmanager
def fitting(**attributes):
    module = torch.nn.Module()
    for name, value in attributes.items():
        setattr(module, name, value)
    with Overrides() as overrides:
        yield Rank(module, overrides)


def backup_of(value, kind=SumMetric):
    with fitting(metric=kind()) as lost:
        lost.module.metric.update(*value if isinstance(value, tuple) else (value,))
        lost.report()
    return lost.kept


@contextmanager
def surviving(backup, kind=SumMetric):
    with fitting(metric=synced(kind)) as rank:
        rank.report()
        rank.link.backups.append(backup)
        yield rank


def test_metrics_are_found_wherever_a_script_holds_them():
    enclosed = SumMetric()

    class Slotted:
        __slots__ = ("metric",)

    class Holder(torch.nn.Module):
        shared = SumMetric()

        def training_step(self):
            return enclosed, GLOBAL

    module = Holder()
    module.plain = {"train": [SumMetric()]}
    module.collection = MetricCollection({"sum": SumMetric()})
    module.wrapper = MultioutputWrapper(SumMetric(), 1)
    module.slotted = Slotted()
    module.slotted.metric = SumMetric()
    found = dict(find_metrics({"": module, "Counting": SimpleNamespace(metric=SumMetric())}))
    assert {name for name in found if not name.startswith("tests.")} == {
        *("plain['train'][0]", "collection", "collection.sum", "wrapper", "wrapper.metrics.0", "slotted.metric"),
        *("shared", "training_step.enclosed", "Counting.metric"),
    }
    assert found[f"{__name__}.GLOBAL"] is GLOBAL


def test_a_global_has_one_name_whichever_callbacks_a_rank_has():
    class OnOneRank:
        def on_train_end(self): ...

    class Updating:
        def on_train_batch_end(self):
            GLOBAL.update(1)

    for roots in ({"Updating": Updating()}, {"OnOneRank": OnOneRank(), "Updating": Updating()}):
        assert next(name for name, each in find_metrics(roots) if each is GLOBAL) == f"{__name__}.GLOBAL"


def test_a_lost_ranks_state_counts_until_a_reset_and_forward_is_none():
    with surviving(backup_of(100)) as rank:
        metric = rank.module.metric
        for total in (101, 102):
            assert metric(1) == 1
            rank.report()
            assert metric.compute() == total
        metric.reset()
        metric.update(1)
        assert metric.compute() == 1


@pytest.mark.parametrize("how", ["reset", "replaced"])
def test_a_report_from_before_a_reset_does_not_count(how, caplog):
    backup = backup_of(100)
    with fitting(metric=synced()) as rank:
        rank.report()
        if how == "reset":
            rank.module.metric.reset()
        else:
            rank.module.metric = synced()
        rank.module.metric.update(1)
        rank.link.backups.append(backup)
        assert rank.module.metric.compute() == 1
    assert not caplog.text


def test_metrics_that_ranks_make_in_different_orders_are_not_mixed_up():
    with fitting(tasks=defaultdict(SumMetric)) as lost:
        lost.module.tasks["cats"].update(10)
        lost.module.tasks["dogs"].update(20)
        lost.report()
    with fitting(tasks=defaultdict(synced)) as rank:
        rank.module.tasks["dogs"].update(2)
        rank.report()
        rank.module.tasks["cats"].update(1)
        rank.link.backups.append(lost.kept)
        assert {task: metric.compute() for task, metric in rank.module.tasks.items()} == {"cats": 11, "dogs": 22}


def test_every_metric_of_a_compute_group_is_kept():
    with fitting(both=MetricCollection({"first": SumMetric(), "second": SumMetric()})) as lost:
        for _ in range(2):
            lost.module.both.reset()
            lost.module.both.update(3)
            lost.module.both.update(4)
            copies = pickle.loads(lost.report().latest).copies
            assert [copies[name].tensors["sum_value"] for name in ("both.first", "both.second")] == [7, 7]


def test_what_is_left_at_the_end_of_the_fit_goes_into_rank_0s_state(caplog):
    with surviving(backup_of(100)) as rank:
        rank.module.metric.update(1)
    assert rank.module.metric.sum_value == 101 and not caplog.text
    with surviving(backup_of((torch.rand(3), torch.rand(3)), PearsonCorrCoef), PearsonCorrCoef):
        pass
    assert "metric (PearsonCorrCoef) lacks the batches of a lost rank from now on" in caplog.text


def test_a_metric_that_lacks_something_is_named_once(caplog):
    hidden = synced()
    with surviving(backup_of(torch.ones(MOST_BYTES), CatMetric), CatMetric) as rank:
        for metric in (rank.module.metric, hidden, synced()) * 2:
            metric.update(1)
            metric.compute()
    assert [record.args[0] for record in caplog.records] == ["metric (CatMetric)", "without a name (SumMetric)"]


def test_an_update_after_the_average_is_told_to_be_lacking(caplog):
    with fitting(metric=SumMetric()) as lost:
        lost.report()
        lost.module.metric.update(1)
        lost.backups.note_late_updates()
        lost.report()
    with surviving(lost.kept) as rank:
        rank.backups.inherit(0)
    assert "metric (SumMetric) lacks the last batch" in caplog.text


def test_another_trainers_metrics_are_left_alone(monkeypatch):
    with surviving(backup_of(100)) as rank:
        for module in (metric_sync, metric_lives):
            monkeypatch.setattr(module, "another_is_running", lambda: True)
        rank.module.probe = SumMetric()
        rank.module.probe.update(1)
        rank.module.metric.update(1)
        rank.module.metric.sync(dist_sync_fn=lambda tensor, group: [tensor])
        assert rank.module.metric.sum_value == 1
        monkeypatch.undo()
        rank.module.later = SumMetric()
        assert set(rank.backups.take(2, stepped=True).latest.copies) == {"metric"}


@pytest.mark.parametrize("seed", range(2))
def test_lists_arrive_whole_and_what_is_kept_is_bounded(seed, monkeypatch):
    monkeypatch.setattr(metric_copies, "MOST_BYTES", bound := 2**16)
    chance, whole = random.Random(seed), 0
    with fitting(metric=CatMetric(), steady=CatMetric()) as rank:
        for _ in range(150):
            if chance.random() < 0.15:
                rank.module.metric.reset()
            rank.module.metric.update(torch.rand(chance.choice([1, 100, 6000])))
            rank.module.steady.update(torch.rand(2))
            rank.report()
            assert len(rank.kept.latest) + sum(map(len, rank.kept.pieces)) < 3.1 * bound
            states = rebuild(pickle.loads(rank.kept.latest).copies, list(map(pickle.loads, rank.kept.pieces)))
            for name, metric in rank.module.named_children():
                if states[name] is None:
                    assert torch.cat(metric.value).nbytes > 0.9 * bound
                else:
                    assert torch.cat(states[name]["value"]).equal(torch.cat(metric.value))
                    whole += 1
    assert 150 < whole < 300


def test_a_metric_that_serves_as_the_loss_can_be_copied():
    metric = SumMetric()
    loss = metric(torch.ones(2, requires_grad=True) * 2)
    assert copy_without_graph(metric).compute() == 4 and loss.requires_grad
