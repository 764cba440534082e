"""Separate hosts, as network namespaces, reached through a real sshd."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lightning_flodl.cli import sync
from rig import network as networks
from rig.processes import CLI, SECRET
from tests.faults.runs import Run

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture
def network():
    if reason := networks.why_not():
        pytest.skip(reason)
    made = networks.Network(3)
    yield made
    made.close()


@pytest.fixture
def cluster(network, processes):
    """Writes a cluster file for hosts 1 and 2, each with an sshd and a directory of its own."""
    if SSHD is None:
        pytest.skip("needs openssh-server")
    folder, servers = processes.folder, []
    os.makedirs("/run/sshd", exist_ok=True)
    for key in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "sshd_config").write_text(
        f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\nStrictModes no\nPidFile none\n"
        "PermitRootLogin prohibit-password\nUsePAM yes\nPasswordAuthentication no\n"
    )
    (folder / "ssh_config").write_text(
        f"Host one\n  HostName {network.address(1)}\nHost two\n  HostName {network.address(2)}\n"
        "  ProxyJump one\n  RemoteCommand tmux attach\n  RequestTTY force\n"
        f"Host closed\n  HostName {network.address(1)}\n  Port 2222\n"
        f"Host *\n  IdentityFile {folder}/user_key\n  StrictHostKeyChecking no\n"
        "  UserKnownHostsFile /dev/null\n  LogLevel ERROR\n"
    )
    for host in (1, 2):
        servers.append(processes.start(*network.on(host), SSHD, "-D", "-e", "-f", folder / "sshd_config"))
        servers[-1].says("Server listening")

    def write(**changes):
        hosts = []
        for name in ("one", "two"):
            (folder / f"it's {name}").mkdir(exist_ok=True)
            env = {**processes.env, "A_VARIABLE": "a 'b' $c"}
            env.pop("FLODL_SECRET", None)
            hosts.append(
                {
                    "address": name,
                    "devices": 1,
                    "directory": str(folder / f"it's {name}"),
                    "python": sys.executable,
                    "env": env,
                }
            )
        hosts[1] |= changes
        (folder / "cluster.yaml").write_text(json.dumps({"version": 1, "ssh_config": "ssh_config", "hosts": hosts}))
        return ["--cluster", folder / "cluster.yaml"]

    yield write
    for server in servers:
        server.process.terminate()


def test_three_hosts_over_ssh(network, cluster, processes):
    run, awkward = (
        Run(processes, hold=True, strategy={"averaging": {"outer": "nesterov"}}),
        ["two words", 'it\'s "$HOME"; `id`', "--", "--port", ""],
    )
    del processes.env["FLODL_SECRET"]
    here, there = run.folder / "project", run.folder / "it's two"
    for folder, names in ((here, ["new.py", "ignored.bin"]), (there, ["theirs.txt", "old.py", "edited.py", "new.py"])):
        folder.mkdir()
        for name in names:
            (folder / name).write_text(str(folder))
    (here / ".gitignore").write_text("*.bin\n")
    (there / sync.MANIFEST).write_text(f"{sync._stamp(there / 'old.py')} old.py\0" + "1:1 edited.py\0")
    (here / "old.py").mkdir()  # A folder has taken that file's place.
    (here / "old.py" / "part.py").touch()
    (here / "old.py" / "common.py").symlink_to("../ignored.bin")
    (here / "data").mkdir()
    (here / "data" / ".gitkeep").touch()
    (there / "data").symlink_to(run.folder / "it's one")
    launcher = processes.start(
        *network.on(0),
        *CLI,
        "launch",
        *cluster(sync=True),
        "--devices",
        2,
        "--run-dir",
        "run",
        *run.script,
        *awkward,
        cwd=here,
    )
    run.trains(launcher, ranks=4)
    secret_file = here / "run" / "secret"
    secret = secret_file.read_text().strip()
    assert secret_file.stat().st_mode & 0o777 == 0o600
    assert not any(secret in " ".join(process.cmdline()) for process in processes.alive())
    run.let_go()
    output = launcher.succeeds()
    run.assert_finished(ranks=4, nominal=4)
    assert secret not in output and "[one:" in output and "[two:" in output
    assert {path.name for path in there.iterdir() if path.is_file()} == {
        ".gitignore",
        "new.py",
        "edited.py",
        "theirs.txt",
        sync.MANIFEST,
    }
    assert not (there / "run").exists() and (there / "data").is_symlink()
    assert "data is a link on two" in output and not (there / "data" / ".gitkeep").exists()
    assert (
        there / "old.py" / "part.py"
    ).exists() and "common.py is a link to ../ignored.bin, which two lacks" in output
    assert (there / "new.py").read_text() == str(here)
    assert [path.read_text() for path in there.glob(f"{sync.REPLACED}/*/new.py")] == [str(there)]
    notes = run.notes("arguments")
    assert [note["arguments"] for note in notes] == [awkward] * 4
    assert sum(note["variable"] == "a 'b' $c" for note in notes) == 2


def test_bad_hosts_fail_quickly_and_doctor_says_why(network, cluster, processes):
    run = Run(processes)
    for changes, text in (
        ({"address": "closed"}, "ssh to closed failed"),
        ({"python": "/no/such/python"}, "Check its `directory`, and that its `python`"),
    ):
        processes.start(*network.on(0), *CLI, "launch", *cluster(**changes), "--devices", 1, *run.script).fails(text)
    output = processes.start(*network.on(0), *CLI, "doctor", *cluster(devices="cuda:7")).fails("cuda:7 is missing")
    assert (
        output.count("FAILED") == 1
        and f"reaches {network.address(0)}:1337" in output
        and "reaches 127.0.0.1:" in output
    )


@pytest.mark.parametrize("mode", ["cpu_async", "nccl_cadence"])
def test_a_short_outage_is_ridden_out_and_a_long_one_is_a_death(network, processes, mode):
    run = Run(processes, mode=mode, hold=True, strategy={"resilience": {"heartbeat_timeout": 5}})
    launcher = processes.start(*network.on(0), *CLI, "launch", "--devices", 1, "--min-ranks", 2, *run.script)
    (run.folder / "far").mkdir()
    far = processes.start(
        *network.on(1), *CLI, "join", network.address(0), "--devices", 1, *run.script, cwd=run.folder / "far"
    )
    run.trains(launcher, ranks=2)
    network.connect(1, False)
    time.sleep(1)
    network.connect(1, True)
    run.trains(launcher, ranks=2, step=max(note["step"] for note in run.notes("ranks")) + 6)
    assert "is lost" not in launcher.output
    network.connect(1, False)
    launcher.says("sent no heartbeat for 5 s")
    network.connect(1, True)  # The host comes back, and must not affect the model.
    run.let_go()
    launcher.succeeds()
    far.fails("The coordinator is lost")
    run.assert_finished(ranks=1, nominal=2)


def test_a_frozen_agent(network, processes):
    run = Run(
        processes, hold=True, strategy={"resilience": {"heartbeat_timeout": 3}, "averaging": {"wire_dtype": "float32"}}
    )
    launcher = processes.start(*network.on(0), *CLI, "launch", "--devices", 1, "--min-ranks", 2, *run.script)
    far = processes.start(
        *network.on(1), *CLI, "join", network.address(0), "--devices", 1, *run.script, env={"FLODL_SECRET": SECRET}
    )
    run.trains(launcher, ranks=2)
    far.process.send_signal(signal.SIGSTOP)
    launcher.says("sent no heartbeat for 3 s")
    far.process.send_signal(signal.SIGCONT)
    run.let_go()
    launcher.succeeds()
    far.fails()
    run.assert_finished(ranks=1, nominal=2)
