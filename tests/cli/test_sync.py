"""Which files `sync` copies, and what it does with those that the host has."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from lightning_flodl.cli import sync
from lightning_flodl.cli.cluster import Cluster, RemoteHost
from lightning_flodl.core.errors import UsageError
from rig.processes import SECRET, free_port

KEPT = [".gitignore", "data/small.csv", "inner/code.py", "it's a name.py", "link", "train.py"]
ODD_NAMES = [
    "#a#",
    ";b",
    "#c/;d",
    "-",
    "-e",
    "!",
    "(",
    " f ",
    "g\nh",
    "i\r",
    "j\\k",
    "[l]*?",
    "m:n",
    "$(o)'\"",
    "\udcff",
]
ODD_FILES = {name: f"number {number}" for number, name in enumerate(ODD_NAMES)}
MOCK_SSH = '#!/bin/sh\nwhile [ "$1" != "--" ]; do shift; done; shift; shift\nexec sh -c "$*"\n'


def write(folder, files):
    """A text that starts with an arrow stands for a link."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if text.startswith("-> "):
            path.symlink_to(text.removeprefix("-> "))
        else:
            path.write_text(text)


def read(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        for path in (folder / parent / name for name in folders + files):
            if path.is_symlink():
                found[str(path.relative_to(folder))] = f"-> {os.readlink(path)}"
            elif path.is_file():
                found[str(path.relative_to(folder))] = path.read_text(errors="replace")
    return found


@pytest.mark.parametrize("repository", [False, True])
def test_what_git_ignores_and_every_secret_stay_here(tmp_path, repository):
    files = dict.fromkeys([*KEPT, "data/large.csv", "inner/cache.pyc", "elche/old/.lock", "elche/old/secret"], "")
    files |= {".gitignore": "data/*\r\n!data/small.csv\r\n", "inner/.gitignore": "*.pyc\n.gitignore\n"}
    files |= {".env": f"FLODL_SECRET={SECRET}\n", sync.MANIFEST: ""}
    write(tmp_path, files | {"link": "-> train.py"})
    (tmp_path / "notepad.txt").write_text(SECRET, encoding="utf-16")
    for folder in (tmp_path, tmp_path / "inner")[not repository :]:
        subprocess.run(["git", "init", "-q", folder], check=True)
    assert sync.project_files(tmp_path, SECRET) == KEPT


@pytest.mark.parametrize("rule", ["*", "project/", "project/*", "*\n!*/\n!.gitignore"])
def test_a_project_that_an_outer_repository_ignores_is_copied(tmp_path, rule):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path, {".gitignore": rule, "project/.gitignore": "*.bin", "project/a.py": "", "project/b.bin": ""})
    assert sync.project_files(tmp_path / "project", SECRET) == [".gitignore", "a.py"]


def test_an_outer_repository_that_holds_the_project_has_its_say(tmp_path):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    write(tmp_path, {".gitignore": "*.bin", "project/a.py": "", "project/b.bin": ""})
    assert sync.project_files(tmp_path / "project", SECRET) == ["a.py"]


class Pair:
    """A project and its copy on a host, which is reached through a mock of ssh."""

    def __init__(self, root):
        self.here = root / "here"
        self.there = root / "there"
        self.here.mkdir()
        self.there.mkdir()

    def sync(self):
        host = RemoteHost("far", "far", directory=str(self.there))
        sync.copy(Cluster(), host, self.here, sync.project_files(self.here, SECRET))
        return {name: text for name, text in read(self.there).items() if name != sync.MANIFEST}


@pytest.fixture
def pair(tmp_path, monkeypatch):
    write(tmp_path, {"bin/ssh": MOCK_SSH})
    (tmp_path / "bin/ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return needs_rsync(Pair(tmp_path))


def needs_rsync(pair):
    if not shutil.which("rsync"):
        pytest.skip("needs rsync")
    return pair


def test_any_name_is_copied_and_later_deleted(pair):
    write(pair.here, ODD_FILES)
    assert pair.sync() == ODD_FILES
    for name in ODD_FILES:
        (pair.here / name).unlink()
    assert pair.sync() == {}


@pytest.mark.parametrize(
    ("here", "there", "warning"),
    [
        ({"data": "-> /here"}, {"data": "-> /there"}, "data is a link on far, to /there"),
        ({"data": "text"}, {"data": "-> /there"}, "data is a link on far, to /there"),
        ({"data/a": "text"}, {"data": "-> ../bin"}, "nothing is copied into it"),
        ({"data": "-> /here"}, {"data/a": "its own"}, "data is a link here and a folder on far"),
        ({"data": "-> /here"}, {"data": "its own"}, "data is a link here and a file on far"),
        ({"data": "-> /same"}, {"data": "-> /same"}, ""),
    ],
)
def test_the_hosts_links_and_data_stay(pair, caplog, here, there, warning):
    write(pair.here, here | {"a.py": "code"})
    write(pair.there, there)
    assert pair.sync() == pair.sync() == there | {"a.py": "code"}
    assert warning in caplog.text if warning else not caplog.text
    shutil.rmtree(pair.here)
    write(pair.here, {"b.py": "code"})
    assert pair.sync() == there | {"b.py": "code"}


@pytest.mark.parametrize(("here", "there"), [("x", "x/a"), ("x/a", "x")])
def test_a_file_against_a_folder_is_named(pair, here, there):
    write(pair.here, {here: "ours"})
    write(pair.there, {there: "its own"})
    with pytest.raises(UsageError, match=r"x is a \w+ here and a \w+ on far"):
        pair.sync()
    assert read(pair.there) == {there: "its own"}


def test_what_sync_has_brought_follows_the_project_from_any_kind_to_any_other(pair):
    kinds = [{"x": "a file"}, {"x/deep/a": "in a folder"}, {"x": "-> one"}, {"x": "-> two"}]
    for number in (0, 1, 2, 3, 0, 2, 1, 0):
        shutil.rmtree(pair.here)
        write(pair.here, kinds[number])
        assert pair.sync() == kinds[number]


def test_a_link_that_the_host_has_turned_elsewhere_is_its_own(pair):
    write(pair.here, {"data": "-> /one"})
    pair.sync()
    (pair.there / "data").unlink()
    write(pair.there, {"data": "-> /two"})
    assert pair.sync() == {"data": "-> /two"}


@pytest.fixture
def real_ssh(processes):
    """A config for an sshd on this machine. It has a LocalForward, whose port the user's own session holds."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    if sshd is None or os.geteuid() != 0:
        pytest.skip("needs root and openssh-server")
    folder = processes.folder
    port = free_port()
    os.makedirs("/run/sshd", exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
        "PidFile none\nPermitRootLogin prohibit-password\nUsePAM yes\nPasswordAuthentication no\n"
    )
    server = processes.start(sshd, "-D", "-e", "-f", folder / "sshd_config")
    server.says("Server listening")
    with socket.create_server(("127.0.0.1", 0)) as held:
        (folder / "ssh_config").write_text(
            f"Host far\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/key\nStrictHostKeyChecking no\n"
            "UserKnownHostsFile /dev/null\nExitOnForwardFailure yes\n"
            f"LocalForward 127.0.0.1:{held.getsockname()[1]} 127.0.0.1:{port}\n"
        )
        yield folder / "ssh_config"
    server.process.terminate()


def test_a_real_host_with_a_local_forward_is_synced_and_runs_a_command_through_a_tunnel(real_ssh, processes):
    """The command is pytest, which is in the host's environment and not on the PATH that ssh gives."""
    pair = needs_rsync(Pair(processes.folder))
    write(pair.here, ODD_FILES)
    host = {"address": "far", "devices": 1, "directory": str(pair.there), "python": sys.executable}
    host |= {"env": processes.env, "tunnel": True, "sync": True}
    cluster = processes.folder / "cluster.yaml"
    cluster.write_text(json.dumps({"ssh_config": str(real_ssh), "hosts": [host]}))
    options = ("--bind", "127.0.0.1", "--port", 0, "--devices", 0, "--cluster", cluster, "--run-dir", "../run")
    processes.cli("launch", *options, "pytest", "--version", cwd=pair.here).fails(f"] pytest {pytest.__version__}")
    assert read(pair.there).items() > ODD_FILES.items()
