"""A command that a package has installed, in the place of a script."""

import sys
import sysconfig

import pytest

from lightning_flodl.cli import script, ssh
from lightning_flodl.cli.main import parse
from lightning_flodl.core.errors import UsageError
from lightning_flodl.wire import states

BODY = "import sys\nprint('STARTED', sys.argv)\n"
OWN = f"#!{sys.executable}\n{BODY}"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a program into one of two folders on PATH."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path}/first:{tmp_path}/second:/usr/bin:/bin")

    def write(text, folder="first", name="trainit"):
        path = tmp_path / folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)
        return str(path)

    return write


@pytest.mark.parametrize(
    "start",
    [
        f"#!{sys.executable}\n",
        f"#!{sys.executable} -s\n",
        "#!/usr/bin/env python3\n",
        f"#!/bin/sh\n'''exec' \"{sys.executable}\" \"$0\" \"$@\"\n' '''\n",
    ],
)
def test_a_command_on_path_runs_under_our_python(install, start):
    install("#!/bin/bash\nexec other\n")
    path = install(start + BODY, "second")
    assert script.script_command(["trainit", "train", "-m"]) == [sys.executable, path, "train", "-m"]


def test_a_command_of_this_environment_needs_no_path(install):
    install("#!/other/bin/python\n", name="pytest")
    assert script.script_command(["pytest"])[1] == f"{sysconfig.get_path('scripts')}/pytest"


def test_a_file_here_wins_over_a_command(install, tmp_path):
    install(OWN)
    (tmp_path / "trainit").write_text(BODY)
    assert script.script_command(["trainit"]) == [sys.executable, "trainit"]


def test_a_command_of_another_environment_is_refused(install, tmp_path):
    (other := tmp_path / "python").symlink_to(sys.executable)
    install(f"#!{other}\n{BODY}")
    with pytest.raises(UsageError, match=f"belongs to another environment, that of {other}, "):
        script.script_command(["trainit"])


@pytest.mark.parametrize("name", ["trainit", "first/trainit", "sh", "/bin/sh"])
def test_what_is_no_python_program_is_refused(install, name):
    install("#!/usr/bin/env bash\npython train.py\n")
    with pytest.raises(UsageError, match="is not a Python program"):
        script.script_command([name])


def test_resume_tells_a_command_from_a_folder(install, tmp_path):
    def resumed(*words):
        options = parse(["launch", "--resume", *words])
        return options.resume, options.script

    install(OWN)
    (tmp_path / "trainit").mkdir()  # The project's package may have its command's name.
    assert resumed("trainit", "train") == ("", ["trainit", "train"])
    assert resumed("test", "trainit", "train") == ("test", ["trainit", "train"])
    (tmp_path / "trainit" / states.NAME).touch()
    assert resumed("trainit", "trainit") == ("trainit", ["trainit"])


def test_the_strategys_variable_goes_to_other_hosts(monkeypatch, capfd):
    monkeypatch.setenv(script.STRATEGY_VARIABLE, "elche")
    assert script.shell_line(["join", "a b"]) == "PL_TRAINER_STRATEGY=elche flodl-lightning join 'a b'"
    far = ["env", "-i", "sh", "-c", 'read -r variables && eval "$variables" && echo "$PL_TRAINER_STRATEGY"']
    ssh.start(far, {}).communicate(timeout=60)
    assert capfd.readouterr().out == "elche\n"


def test_launch_starts_a_command(install, processes):
    path = install(OWN)
    launcher = processes.cli("launch", "--bind", "127.0.0.1", "--port", 0, "--devices", 1, "--resume", "trainit", "-x")
    launcher.fails(f"STARTED {[path, '-x']}")


KNOWS_NO_RANKS = """
import sys, torch
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

trainer = Trainer(accelerator="cpu", max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
model = BoringModel()
for call in sys.argv[1:]:
    rows = getattr(trainer, call)(model, torch.utils.data.DataLoader(torch.zeros(11, 32), 2))
    print("RESULT", call, rows and sum(map(len, rows)), trainer.world_size)
"""


@pytest.mark.parametrize("calls", [["predict"], ["predict", "fit", "predict"]])
def test_a_script_that_knows_nothing_of_the_strategy_gets_all_predictions(processes, calls):
    (processes.folder / "command.py").write_text(KNOWS_NO_RANKS)
    processes.env[script.STRATEGY_VARIABLE] = "elche"
    output = processes.cli(
        "launch", "--bind", "127.0.0.1", "--port", 0, "--devices", 2, "command.py", *calls
    ).succeeds()
    assert output.count("RESULT predict 11 2") == 2 * calls.count("predict")
    assert output.count("RESULT fit None 2") == output.count("mode cpu_cadence, 2 ranks") * 2 == 2 * calls.count("fit")
