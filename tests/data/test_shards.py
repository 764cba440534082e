"""`Shards` by itself, and how its sources are leased."""

import pickle
import random
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from lightning_flodl import Shards
from lightning_flodl.core.pacing.ledger import LedgerState, Reading
from lightning_flodl.core.pacing.sources import SourceLedger
from lightning_flodl.data.lanes import Reader, Request, Ticket
from lightning_flodl.data.shards import ReadFailed

SOURCES = [range(start, start + 5) for start in range(0, 40, 5)]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_one_process_reads_each_sample_once_in_a_new_order(options):
    loader = DataLoader(pickle.loads(pickle.dumps(Shards(SOURCES, iter))), None, **options)
    passes = [list(loader) for _ in range(3)]
    assert all(sorted(each) == list(range(40)) for each in passes) and len(set(map(tuple, passes))) > 1
    assert list(Shards(SOURCES, iter, shuffle=False)) == list(range(40))


@pytest.mark.parametrize("sources", ["data/*.tar", Path("data"), {"a", "b"}, 64])
def test_sources_without_an_order_are_refused(sources):
    with pytest.raises(TypeError, match="pass a list with a fixed order"):
        Shards(sources, iter)


def test_no_sources_and_no_function_are_refused():
    with pytest.raises(ValueError, match="got none: check the path"):
        Shards(Path("nowhere").glob("*.tar"), iter)
    with pytest.raises(TypeError, match="pass a function"):
        Shards([1], [2])


def test_a_read_that_shuffles_goes_on_where_another_rank_stopped():
    def read(source):
        yield from random.sample(source, len(source))
        yield random.random()

    def batch(offset, seed=7):
        reader = Reader(Shards([range(99)], read), 200, list, drop_last=False)
        return reader[Request((Ticket(0, 0, offset, seed),), flush=True)].batch

    assert batch(40) == batch(0)[40:] != batch(0, seed=8)[40:]
    with pytest.raises(ReadFailed, match="has 100 samples, and 101 of it were trained on"):
        batch(101)


def held(ledger):
    return [[source for source, _ in ledger.leased(member).offsets] for member in range(2)]


def test_a_slow_rank_gets_no_last_source_that_a_fast_one_would_finish_sooner():
    ledger = SourceLedger(12, LedgerState(100, 10, samples=1000))
    ledger.deal({0: 2.5, 1: 1.0}, ())
    assert held(ledger) == [[], [10, 11]]


@pytest.mark.parametrize("steady", [False, True])
def test_an_idle_rank_takes_over_a_source_that_is_begun(steady):
    ledger = SourceLedger(2, LedgerState())
    ledger.steady = steady
    ledger.deal({0: 1.0, 1: 1.0}, ())
    ledger.commit(0, 10, Reading(((0, 100, True),), 100))
    ledger.commit(1, 2, Reading(((1, 20, False),), 20))
    ledger.deal({0: 1.0, 1: 5.0}, [1])
    assert held(ledger) == [[], [1]] and ledger.pinned == (set() if steady else {1})
    ledger.deal({0: 1.0, 1: 5.0}, ())
    assert ledger.leased(1 if steady else 0).offsets == ((1, 20),)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_spawned_worker_keeps_the_epochs_seed(monkeypatch, seed):
    with monkeypatch.context() as in_fit:
        in_fit.setattr(Shards, "epoch_seed", lambda: seed)
        order = list(Shards(SOURCES, iter))
        sent = pickle.dumps(Shards(SOURCES, iter))
    assert list(pickle.loads(sent)) == order
