"""How `--resume` is read, and the line that a stop prints."""

import os
import shlex
from pathlib import Path

import pytest

from lightning_flodl.cli import resume
from lightning_flodl.cli.main import parse
from lightning_flodl.wire.states import States


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").touch()


@pytest.mark.parametrize(
    ("typed", "given", "script"),
    [
        ("--resume train.py --lr 1", "", "train.py --lr 1"),
        ("--devices 2 --resume train.py", "", "train.py"),
        ("--resume --devices 2 train.py", "", "train.py"),
        ("--resume old train.py --resume train.py", "old", "train.py --resume train.py"),
        ("--resume=old --devices=2 train.py", "old", "train.py"),
        ("--resume -m train --resume old", "", "-m train --resume old"),
        ("--set mode=cpu_async --resume -- train.py -- x", "", "train.py -- x"),
        ("--devices=2 train.py --resume train.py", None, "train.py --resume train.py"),
    ],
)
def test_the_folder_is_optional_and_the_printed_line_names_it(typed, given, script):
    words = ["launch", *typed.split()]
    options = parse(words)
    assert (options.resume, options.script) == (given, script.split())
    line = shlex.split(resume.line(words, options.script, Path("/a run")))
    assert vars(parse(line[1:])) == vars(options) | {"resume": "/a run"}


def test_without_a_folder_it_is_the_last_run_of_that_command():
    for time, (name, script) in enumerate([("b", ["train.py"]), ("a", ["train.py"]), ("c", ["train.py", "--lr", "1"])]):
        States(Path("elche", name), name, script).look_in()
        os.utime(Path("elche", name, "states.json"), (time, time))
    assert resume.folder_of("", None, ["train.py"]) == Path("elche/a")
    assert resume.folder_of("", None, ["other.py"]) is None
    assert resume.folder_of("", Path("mine"), ["train.py"]) == Path("mine")
