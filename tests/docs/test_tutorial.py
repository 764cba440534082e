"""The tutorial's script and commands, with both of its machines on the loopback interface."""

import json
import re
import shutil
import signal

import pytest

from rig.processes import free_port
from tests.docs.pages import TUTORIAL, Page, on_loopback


class Machines:
    def __init__(self, processes, project):
        self._processes, self._port = processes, free_port()
        self._folders = {"workstation": project.folder, "oldbox": processes.folder / "oldbox"}
        (making,) = re.findall(r"^.* > secret.*$", TUTORIAL.text, re.MULTILINE)
        processes.start("bash", "-c", making, cwd=project.folder).succeeds()
        self._folders["oldbox"].mkdir()
        for name in re.search(r"^scp -p (.*) oldbox:$", TUTORIAL.text, re.MULTILINE)[1].split():
            shutil.copy(project.folder / name, self._folders["oldbox"])

    def run(self, command, *more, having=()):
        first, *rest = TUTORIAL.command(command, *having)
        options = ["--devices", "cpu"] if rest[-1] == "train.py" else []
        folder = self._folders["oldbox" if command == "join" else "workstation"]
        return self._processes.cli(*on_loopback([first, *options, *more, *rest], self._port), cwd=folder)


@pytest.fixture
def machines(processes, project):
    return Machines(processes, project)


def assert_as_shown(output, anchor):
    """The tables in the page's output that has `anchor` still have their columns."""
    (block,) = (each for each in TUTORIAL.blocks("text") if anchor in each)
    labels = [line for line in block.splitlines() if re.match(r"(\[\w+:0\] )?(rank  host|link  |to expect)", line)]
    assert labels and all(" ".join(line.split("] ")[-1].split()) in " ".join(output.split()) for line in labels), output


def test_two_machines_of_which_one_is_lost(machines, processes, project):
    # Left alone, the remaining rank would train for ten seconds before its next window ends.
    launcher = machines.run("launch", "--set", "pacing.align_every=20")
    joiner = machines.run("join", "--name", "oldbox")
    project.trains(launcher, ranks=2)
    status = machines.run("status").succeeds()
    assert "oldbox" in status
    assert_as_shown(status, "% done")

    joiner.process.kill()
    launcher.says("flodl: rank 1 on oldbox is lost")
    project.trains(launcher, ranks=1)
    launcher.process.send_signal(signal.SIGINT)
    launcher.fails("--resume")
    (reading,) = Page("formats.md").blocks("python")
    assert re.fullmatch(r"sigint at step \d+\n", processes.python("-c", reading, cwd=project.folder).succeeds())

    machines.run("report").succeeds()
    assert "oldbox" in (project.folder / "runs/first/report.html").read_text()


@pytest.mark.long
def test_the_script_alone_and_the_probe(machines, processes, project):
    project.trains(alone := processes.python("train.py", cwd=project.folder), ranks=1)
    alone.process.send_signal(signal.SIGINT)
    alone.fails("shutdown.ckpt")

    probe, joiner = machines.run("probe"), machines.run("join", "--name", "oldbox")
    assert_as_shown(probe.succeeds(), "to expect")
    assert "flodl-lightning launch" in probe.output and "oldbox" in probe.output
    joiner.succeeds()


WITHOUT_US = """
import glob, sys, types
sys.modules["lightning_flodl"] = types.SimpleNamespace(ElCheStrategy=None)
from train import Sorter, rows

(path,) = glob.glob("lightning_logs/*/checkpoints/*step=1000.ckpt")
print("LOSS", Sorter.load_from_checkpoint(path, map_location="cpu").training_step(rows(64, seed=2)).item())
"""


@pytest.mark.long
def test_to_the_end_through_a_loss_a_return_and_a_resume(machines, processes, project):
    """In one epoch."""
    for folder in (project.folder, processes.folder / "oldbox"):
        project.edit(folder / "train.py", "max_epochs=5", "max_epochs=1")
    launcher, joiner = machines.run("launch"), machines.run("join", "--name", "oldbox")
    project.trains(launcher, ranks=2)
    launcher.process.send_signal(signal.SIGINT)
    launcher.fails("--resume")
    joiner.fails()

    launcher, joiner = machines.run("launch", having=["--resume"]), machines.run("join", "--name", "oldbox")
    project.trains(launcher, ranks=2)
    joiner.process.kill()
    launcher.says("flodl: rank 1 on oldbox is lost")
    joiner = machines.run("join", "--name", "oldbox")
    assert_as_shown(launcher.succeeds(400), "none left")
    joiner.succeeds()
    assert "rank 1 on oldbox joined the cohort" in launcher.output and re.search("gone +oldbox", launcher.output)
    epoch = json.loads((project.folder / "runs/first/epochs.jsonl").read_text().splitlines()[-1])
    assert (epoch["samples"], epoch["complete"]) == (64_000, True)
    output = processes.python("-c", WITHOUT_US, cwd=project.folder).succeeds()
    assert float(re.search("LOSS (.*)", output)[1]) < 3
