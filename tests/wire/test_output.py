"""Output to a reader that blocks or is gone."""

import os
import select
import threading

from lightning_flodl.wire import output
from rig.processes import wait_until


def test_a_blocked_reader_gets_all_that_fits_and_word_of_the_rest(monkeypatch):
    monkeypatch.setattr(output, "MOST_BYTES", 2**18)
    read, write = os.pipe()
    outlet, lines = output.Outlet(write), [b"%999d\n" % number for number in range(1000)]
    for line in lines:
        outlet.write(line)
    with open(read, "rb") as pipe:
        threading.Thread(
            target=lambda: (outlet.drain(), outlet.write(b"end\n"), outlet.drain(), os.close(write))
        ).start()
        *kept, _, gap, end = pipe.readlines()
    assert 260 < len(kept) < 400 and kept == lines[: len(kept)]
    assert b"output is missing here" in gap and end == b"end\n"


def test_a_closed_reader_costs_only_the_output():
    read, write = os.pipe()
    os.close(read)
    outlet = output.Outlet(write)
    outlet.write(b"x" * 100_000)
    outlet.drain()
    os.close(write)
    assert not outlet._held


def test_a_flush_does_not_wait_for_a_reader_that_takes_nothing(monkeypatch):
    monkeypatch.setattr(output, "FLUSH_SECONDS", 3600)
    read, write = os.pipe()
    outlet = output.Outlet(write)
    outlet.write(b"x" * 2**20)
    wait_until(lambda: not select.select([], [write], [], 0)[1], "a full pipe")
    outlet.flush()
    assert outlet._held
    os.close(read)
    outlet.drain()
    os.close(write)
