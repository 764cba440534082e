"""The cluster file as people save it, and bad input to the commands."""

import re

import pytest

from lightning_flodl.cli import cluster, parsing
from lightning_flodl.cli.cluster import Cluster, RemoteHost
from lightning_flodl.cli.main import parse
from lightning_flodl.core.errors import UsageError
from rig.processes import ROOT, SECRET, free_port

TEXT = "version: 1\nhosts:\n  - address: me@no\n    devices: 2\n    env: {SEED: 007}\n    tunnel: yes\n"
READ = Cluster((RemoteHost("me@no", "no", "2", env={"SEED": "007"}, tunnel=True),))


def read(tmp_path, content):
    (tmp_path / "cluster.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return cluster.read(tmp_path / "cluster.yaml")


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        b"\xfe\xff" + TEXT.replace("\n", "\t\r\n").encode("utf-16-be"),
        TEXT + "\x1a",
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", " \t\r"),
        TEXT.replace(": 2", ': "2"').replace(": 1", ": '1'").replace("yes", '"True"'),
        f"---\n# caf\u00e9 \u201cnotes\u201d\n{TEXT}    python:\n",
    ],
)
def test_a_cluster_file_reads_the_same(tmp_path, content):
    assert read(tmp_path, content) == READ


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (TEXT.replace("devices", "devcies"), "host 1 has an unknown key 'devcies'. Did you mean \"devices\"?"),
        (TEXT.replace("version: 1", "version: 2\nfuture: x"), "format version 2"),
        (TEXT.replace(": 2", ": two"), "devices 'two' is not valid"),
        (TEXT.replace("    devices", "\tdevices"), "Indent with spaces"),
        (TEXT.replace(": 2", ": \u201c2\u201d"), "line 4, has the character U+201C"),
        (TEXT + "    devices: 3\n", "line 7, is not valid YAML: the key 'devices' is repeated"),
        (TEXT + "  - no\n", "two hosts called 'no'"),
        (TEXT.replace("me@no", "-oProxyCommand=x"), "not an ssh destination"),
        (TEXT.encode() + b"# \xe9\n", "line 7, is not UTF-8"),
        (TEXT.replace(": 2", ": \u201c2\u201d").encode("utf-16"), "line 4, has the character U+201C"),
        (TEXT.replace("    devices", "\tdevices").encode("utf-16"), "Indent with spaces"),
        ("", "must be a mapping"),
    ],
)
def test_a_bad_cluster_file_names_the_cause(tmp_path, content, text):
    with pytest.raises(UsageError, match=re.escape(text)):
        read(tmp_path, content)


def test_the_cluster_file_in_the_docs(tmp_path):
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / "hosts.md").read_text(), re.DOTALL)[1]
    assert [host.devices for host in read(tmp_path, text).hosts] == ["cuda:0,cpu", "2"]


@pytest.mark.parametrize(
    ("text", "names"),
    [("2", "auto auto"), ("0, 2", "cuda:0 cuda:2"), ("1,", "cuda:1"), ("[1]", "cuda:1"), ("1,cpu", "cuda:1 cpu")],
)
def test_devices_are_written_as_in_lightning(text, names):
    assert parsing.devices(text) == names.split()


def test_torch_counts_the_gpus(tmp_path, monkeypatch):
    """On ROCm nothing else can: there is no nvidia-smi, and two more variables hide devices."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "torch.py").write_text("class cuda:\n    device_count = lambda: 3")
    assert parsing.devices("auto") == parsing.devices("-1") == ["auto"] * 3
    (tmp_path / "torch.py").write_text("raise OSError('no libamdhip64')")
    with pytest.raises(UsageError, match=r"no libamdhip64.*pass --devices"):
        parsing.devices("auto")


def test_addresses_and_script_arguments():
    with pytest.raises(UsageError, match=r"may or may not end in a port. Write it as \[fe80::1\]:2"):
        parsing.host_and_port("fe80::1:2")
    assert [parsing.host_and_port(each) for each in ("a", "a:1", "[::1]:2", "::1")] == [
        "a:1337",
        "a:1",
        "[::1]:2",
        "[::1]:1337",
    ]
    options = parse(["join", "a:1", "--devices", "2", "train.py", "--devices", "9", "-h"])
    assert (options.devices, options.script) == ("2", ["train.py", "--devices", "9", "-h"])


@pytest.mark.parametrize(
    "text", ["", ":1", "a:", "a:0", "a:65536", "a:x", "a b:1", "http://a:1", "a:1/", "me@a:1", "[::1"]
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(UsageError, match="is not an address"):
        parsing.host_and_port(text)


def test_bad_commands_end_quickly_with_the_fix(processes):
    (processes.folder / "train.py").write_text("print('no Trainer here')")
    nobody, here = f"127.0.0.1:{free_port()}", ["--bind", "127.0.0.1", "--port", 0]
    for arguments, text in (
        (["launch", "missing.py"], "The script missing.py does not exist"),
        (["launch", "--devices", "gpu0", "train.py"], "a list such as cuda:0,cuda:2,cpu"),
        (["launch", "--start", "manual", "--target-ranks", 2, "train.py"], "use --start hybrid"),
        (["launch", *here, "--devices", 0, "--join-timeout", 0.2, "train.py"], "Only 0 of at least 1 rank(s) joined"),
        (["launch", *here, "--devices", 1, "train.py"], "must call fit on a Trainer with strategy=ElCheStrategy"),
        (["join", nobody, "train.py"], "Pass --secret-file, or set FLODL_SECRET"),
        (["join", nobody, "--secret-file", "train.py", "--join-timeout", 0.2, "train.py"], "did not answer"),
        (["status", nobody], "No coordinator answers"),
        (["report", "."], "has no windows.jsonl"),
    ):
        assert "Traceback" not in processes.cli(*arguments).fails(text)
    processes.cli("stop", nobody, env={"FLODL_SECRET": SECRET[:5]}).fails("needs at least 16")
