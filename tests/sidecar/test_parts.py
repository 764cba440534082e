"""The sidecars' parts that need no process and no socket."""

import os
import time

import numpy as np

from lightning_flodl.core.agent import Rank
from lightning_flodl.core.averaging.layout import Region
from lightning_flodl.core.protocol import messages as m
from lightning_flodl.sidecar.config import AgentConfig
from lightning_flodl.sidecar.pieces import cut, round_to_bfloat16
from lightning_flodl.sidecar.ranks import Output, environment
from lightning_flodl.sidecar.streams import Terminal
from lightning_flodl.wire import linux
from lightning_flodl.wire.output import outlet


def test_pieces_cover_their_regions():
    regions = (Region("trained", "float32", "", 0, 40), Region("exact", "uint8", "", 192, 8))
    assert [(piece.start, piece.stop) for piece in cut(regions, 64)] == [(0, 64), (64, 128), (128, 160), (192, 200)]


def test_bfloat16_rounds_ties_to_even():
    ties = np.array([1 + 2**-8, 1 + 3 * 2**-8], np.float32)
    assert round_to_bfloat16(ties).view(np.float32).tolist() == [1, 1 + 2**-6]


def test_output_is_prefixed_by_whole_lines(tmp_path):
    read, write = os.pipe()
    with open(tmp_path / "out", "wb") as target, open(read, "rb"):
        output = Output(read, target.fileno(), lambda: b"> ")
        for data in (b"one\ntw", b"o\r\n\nrest"):
            os.write(write, data)
            output.pump()
        os.close(write)
        output.pump()
        outlet(target.fileno()).drain()
    assert output.ended and (tmp_path / "out").read_bytes() == b"> one\n> two\r\n\n> rest\n"


def test_a_ranks_last_words_are_out_once_its_stream_is_closed(tmp_path, monkeypatch):
    """The launcher tells of the rank's end right afterwards. The thread that writes is late here, as on a busy host."""
    delays = []

    def open_late(*words, **options):
        time.sleep(0.05)
        delays.append(words)
        return open(*words, **options)

    monkeypatch.setattr("lightning_flodl.wire.output.open", open_late, raising=False)
    monkeypatch.setattr("lightning_flodl.wire.output.FLUSH_SECONDS", 60)
    near, far = linux.open_terminal()
    os.write(far, b"\x1b[?25l\rlast words")
    os.close(far)
    with open(tmp_path / "out", "wb") as target:
        Terminal(near, target.fileno(), lambda: b"> ").close()
        assert (tmp_path / "out").read_bytes().endswith(b"> last words\n\x1b[?25h")
    assert delays


def test_a_rank_learns_its_place_and_not_the_secret(monkeypatch):
    monkeypatch.setenv("FLODL_SECRET", "for the agent alone")
    config = AgentConfig("", "", "box", ["cpu"], [["python"]], supervised=True)
    seat = m.Seat(member=5, slot=0, view=m.View((2, 5), ("other", "box"), (0, 1)))
    env = environment(config, Rank(seat, 1, True, False, 0.0, 0.0))
    assert [env[name] for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE")] == ["1", "0", "1", "2"]
    assert env["CUDA_VISIBLE_DEVICES"] == "" and "FLODL_SECRET" not in env
