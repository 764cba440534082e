"""A stop never writes over another run's state."""

import pytest

from lightning_flodl.wire import earlier_runs, files


def stop(path, run, step, resumed=()):
    earlier_runs.make_room(str(path), run, step, resumed)
    path.write_text(f"{run} {step}")
    files.write_record(files.metadata_path(path), kind="checkpoint", run=run, step=step)


@pytest.mark.parametrize(
    ("run", "step", "resumed", "kept"),
    [
        ("first", 2, (), False),
        ("second", 2, (), True),
        ("second", 60, ["first"], False),
        ("second", 2, ["first"], True),
    ],
)
def test_an_earlier_stop_is_kept_unless_this_run_has_got_beyond_it(tmp_path, run, step, resumed, kept):
    stop(tmp_path / "shutdown.ckpt", "first", 50)
    stop(tmp_path / "shutdown.ckpt", run, step, resumed)
    held = {path.read_text() for path in tmp_path.glob("*.ckpt")}
    assert held == {f"{run} {step}"} | ({"first 50"} if kept else set())
    assert len(list(tmp_path.glob("*.meta.json"))) == len(held)


def test_stops_of_one_name_are_all_kept(tmp_path):
    for step, run in enumerate(["a/b", "other", "a/b", "last"]):
        stop(tmp_path / "shutdown.ckpt", run, step)
    assert len({path.read_text() for path in tmp_path.glob("*.ckpt")}) == 4
