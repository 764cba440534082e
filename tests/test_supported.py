"""On another system, or beside another Lightning, the first thing that fails is our own message."""

import ast
import importlib
import re
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

import lightning_flodl
from lightning_flodl.core import version
from lightning_flodl.core.errors import UsageError
from lightning_flodl.plugin import public
from rig.processes import ROOT

PACKAGE = ROOT / "lightning_flodl"
TREES = {"lightning.pytorch": "lightning", "pytorch_lightning": "pytorch-lightning"}
LINUX_ONLY = re.compile(
    r"\b(import|from) (fcntl|resource|termios|tty|pty|ctypes)\b|/proc/|/sys/fs|ipc://@"
    r"|\bos\.(sched_\w+|memfd_create|posix_fallocate|eventfd|pidfd_open|pipe2)|SOCK_SEQPACKET|SO_PEERCRED|epoll"
)
# Takes from this Python what Windows lacks, which includes all that macOS lacks. The libraries are imported before.
WITHOUT_LINUX = """
import asyncio, os, signal, socket, sys, tempfile, uuid, psutil, wrapt
for name in ("fcntl", "resource", "termios", "tty", "pty", "pwd", "grp"):
    sys.modules[name] = None
for name in ("SIGUSR1", "SIGUSR2", "SIGHUP", "SIGKILL", "SIGTSTP", "SIGALRM", "SIGCHLD", "SIGPIPE", "setitimer"):
    delattr(signal, name)
for name in ("fork", "killpg", "getuid", "openpty", "pread", "sched_getaffinity", "posix_fallocate", "setsid"):
    delattr(os, name)
del socket.AF_UNIX
sys.platform = {platform!r}
"""


def test_the_supported_ranges_are_those_that_pip_installs():
    text = re.search(r"^dependencies = (\[.*?^\])", (ROOT / "pyproject.toml").read_text(), re.DOTALL | re.MULTILINE)
    declared = {each.name: each.specifier for each in map(Requirement, ast.literal_eval(text[1]))}
    assert declared["lightning"] == version.SUPPORTED_LIGHTNING
    assert declared["torch"] == version.SUPPORTED_TORCH


@pytest.mark.parametrize("release", ["2.6.0", "2.6.0.post0", "2.6.0+nv26.1", "2.6.1rc0", "2.6.1.dev20260101", "2.6.10"])
def test_a_release_within_the_range_is_accepted(release):
    assert version.is_within(release, version.SUPPORTED_LIGHTNING)


@pytest.mark.parametrize("release", ["2.5.6", "2.6.0rc0", "2.7.0dev", "2.7.0rc1", "2.7.0+local", "2.60.0", "3.0", "?"])
def test_a_release_outside_the_range_is_refused_with_the_fix(release):
    with pytest.raises(
        UsageError, match=rf'lightning {re.escape(release)} is installed\. Run: pip install "lightning>='
    ):
        version.check_lightning("lightning", release)


def ways_to_build(tree):
    """Each is made ready here, as at the top of a script, which must not fail."""
    trainer = importlib.import_module(tree).Trainer
    strategy = public.load(tree, "ElCheStrategy")
    subclass = type("Own", (strategy,), {})
    return [strategy, subclass, public.load(tree, "ElCheEnvironment"), lambda: trainer(strategy="elche")]


@pytest.mark.parametrize(("tree", "distribution"), TREES.items())
def test_another_lightning_is_refused_only_when_the_strategy_is_built(tree, distribution, monkeypatch):
    (other_tree,) = TREES.keys() - {tree}
    monkeypatch.setattr(importlib.import_module(tree.partition(".")[0]), "__version__", "2.7.0")
    for build in ways_to_build(tree):
        with pytest.raises(UsageError, match=rf"and {distribution} 2\.7\.0 is installed"):
            build()
    assert importlib.import_module(tree).Trainer(accelerator="cpu", strategy="ddp", logger=False).num_devices == 1
    assert public.load(other_tree, "ElCheStrategy")().mode == "cpu_cadence"


@pytest.mark.parametrize("tree", TREES)
@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_another_system_is_refused_when_the_strategy_is_built(tree, platform, monkeypatch):
    importlib.import_module(tree)
    monkeypatch.setattr(sys, "platform", platform)
    for build in [*ways_to_build(tree), lightning_flodl.ElCheStrategy]:
        with pytest.raises(UsageError, match=r"runs on Linux.*WSL2"):
            build()


def run_without_linux(platform, libraries, code):
    script = f"import {libraries}\n{WITHOUT_LINUX.format(platform=platform)}\n{code}"
    return subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("platform", "command"), [("darwin", ["doctor"]), ("win32", ["launch", "train.py"])])
def test_the_command_line_names_linux_and_wsl2(platform, command):
    code = f"sys.argv[1:] = {command}\nfrom lightning_flodl.cli.main import main\nmain()"
    done = run_without_linux(platform, "zmq", code)
    assert done.returncode == 2 and "Traceback" not in done.stderr, done.stderr
    assert re.search("runs on Linux.*WSL2", done.stderr)


def test_every_public_name_imports_without_linux():
    code = (
        "from lightning_flodl.pytorch_lightning import *\nfrom lightning_flodl import *\nprint('ok')\nElCheStrategy()"
    )
    done = run_without_linux("win32", "zmq, lightning, pytorch_lightning", code)
    assert done.stdout == "ok\n", done.stderr
    assert re.search("UsageError: .*runs on Linux.*WSL2", done.stderr.splitlines()[-1])


def test_every_call_that_only_linux_has_is_in_one_module():
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert [name for name, source in sources.items() if LINUX_ONLY.search(source)] == ["wire/linux.py"]
