"""What a joining rank gets from the user's broadcasts, and what it is told where the cohort has no value."""

import pickle
import tempfile

import pytest

from lightning_flodl.rank import broadcasts
from lightning_flodl.rank.broadcasts import Replay
from lightning_flodl.rank.cohort import NO_HOOK
from tests.rank.test_cohort import cohort_of

LARGE = bytes(range(256)) * 2**13


def remembering():
    cohort = cohort_of()
    cohort.remembering = True
    return cohort


def joiner_of(cohort):
    joiner = cohort_of(joining=True)
    joiner.replay = Replay(cohort.broadcasts.contents())
    return joiner


def send(cohort, hook, value="own", source=0):
    cohort.running_hook = lambda: hook
    return cohort.broadcast("strategy.broadcast", source, lambda: value)


def test_each_hook_gets_its_values_in_order_and_as_they_were_sent():
    cohort, changing = remembering(), ["as sent"]
    for hook, value in (("setup", 1), ("on_sanity_check_start", 2), ("on_train_start", changing), ("setup", LARGE)):
        send(cohort, hook, value)
    changing.append("changed since")
    joiner = joiner_of(cohort)
    assert [send(joiner, hook) for hook in ("setup", "setup", "on_train_start")] == [1, LARGE, ["as sent"]]


def test_a_call_that_the_cohort_did_not_make_is_refused_by_name():
    cohort = remembering()
    send(cohort, "setup", 1)
    joiner = joiner_of(cohort)
    send(joiner, "setup")
    for hook, reason in (("setup", "made fewer"), ("on_load_checkpoint", "did not make")):
        with pytest.raises(RuntimeError, match=rf"strategy.broadcast in {hook}, at .*test_broadcasts.py.*{reason}"):
            send(joiner, hook)
    assert send(joiner, "setup", source=joiner.rank) == "own"


def test_a_value_that_could_not_be_kept_is_refused_by_name(monkeypatch, tmp_path):
    without_disk, unjoinable = remembering(), remembering()
    unjoinable.broadcasts.any_size = False
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    for cohort, reason in ((without_disk, "could not be written"), (unjoinable, "values of that size")):
        assert [send(cohort, "setup", value) for value in (LARGE, 1)] == [LARGE, 1]
        with pytest.raises(RuntimeError, match=reason):
            send(joiner_of(cohort), "setup")


def test_an_epoch_replaces_only_the_values_of_the_hooks_that_it_runs():
    cohort = remembering()
    for hook in ("train_dataloader", "on_train_epoch_start", NO_HOOK):
        send(cohort, hook, "start-up")
    joiner = joiner_of(cohort)
    assert send(joiner, "train_dataloader") == send(joiner, NO_HOOK) == "start-up"
    cohort.broadcasts.replace({})
    for epoch, hooks in enumerate((["on_train_epoch_start", "val_dataloader"], ["on_train_epoch_start"])):
        cohort.broadcasts.begin_anew()
        for hook in hooks:
            send(cohort, hook, epoch)
    joiner.replay.rewind(but=NO_HOOK)
    joiner.replay.update(cohort.broadcasts.contents())
    hooks = ("train_dataloader", "val_dataloader", "on_train_epoch_start")
    assert [send(joiner, hook) for hook in hooks] == ["start-up", 0, 1]
    with pytest.raises(RuntimeError, match="made fewer"):
        send(joiner, NO_HOOK)


@pytest.mark.parametrize("value", ["small", LARGE], ids=["small", "large"])
def test_only_small_values_travel_in_a_message(monkeypatch, value):
    bulk_store = {}
    monkeypatch.setattr(
        broadcasts.bulk, "put", lambda _, keys, kept, **__: bulk_store.update({keys[0]: pickle.dumps(kept)})
    )
    monkeypatch.setattr(broadcasts.bulk, "get", lambda _, key, **__: pickle.loads(bulk_store[key]))
    record = broadcasts.Broadcasts()
    record.keep("key", value)
    packed = broadcasts.pack(None, "name", record.contents())
    assert len(packed) < 1000 and bool(bulk_store) == (value is LARGE)
    assert Replay(broadcasts.unpack(None, packed)).recall("key") == value
