"""The cluster file as people save it, and bad input to the commands."""

import logging
import multiprocessing
import re
import sys

import pytest
import yaml

from lightning_flodl.cli import cluster, parsing, script, ssh
from lightning_flodl.cli.cluster import Cluster, RemoteHost
from lightning_flodl.cli.main import main, parse
from lightning_flodl.core.errors import UsageError
from lightning_flodl.wire import output, secret
from rig.processes import ROOT, SECRET, free_port

TEXT = "version: 1\nhosts:\n  - address: me@no\n    devices: 2\n    env: {SEED: 007}\n    tunnel: yes\n"
ALIASES = "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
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
        (TEXT.replace("me@no", "me@no:2222"), "has a port"),
        (TEXT + "coordinator: here:1337\n", "name or address alone"),
        (TEXT + "defaults: {python: py}\n", "unknown key 'defaults'"),
        (TEXT + "    <<: [a]\n", "`<<` takes mappings"),
        (TEXT + '    name: "\\e[2J"\n', "one line of text"),
        (TEXT + "x-a: &a [*a]\n", "alias inside its own anchor"),
        pytest.param(TEXT + "#" * 2**17, "more than 128 KiB", id="size"),
        pytest.param("hosts: " + "[" * 50_000, "nested more than 16 deep", id="nesting"),
        pytest.param(f"{TEXT}x-0: &a0 x\n{ALIASES}", "expand to more than 1 MiB", id="aliases"),
        pytest.param(f"x-0: &a {'x' * 50_000}\nhosts: [{'*a,' * 100}]", "expand to more", id="aliases of text"),
        pytest.param(f"hosts: [{'a,' * 1025}]", "1,025 hosts, and may list 1,024", id="hosts"),
        pytest.param(TEXT.replace(": 2", f": [{'cpu,' * 257}]"), "lists 257 devices", id="devices"),
        *(
            pytest.param(TEXT.replace(old, new * 20_000, 1), text, id=f"long {old}")
            for old, new, text in [
                ("1", "1", "no valid format version"),
                ("2", "2", "is not valid"),
                ("devices", "d", "not valid YAML"),
                ("me@no", "n", "not an ssh destination"),
                ("yes", "y", "true or false"),
                ("yes", "*y", "not valid YAML"),
            ]
        ),
    ],
)
def test_a_bad_cluster_file_names_the_cause(tmp_path, content, text):
    with pytest.raises(UsageError, match=re.escape(text)) as refusal:
        read(tmp_path, content)
    assert len(said := str(refusal.value).replace(str(tmp_path), "")) < 400 and said.isprintable()


def test_merges_follow_yaml(tmp_path):
    text = """
    gpu: &gpu {devices: 2, python: first}
    shared:
      far: &far {devices: 3, tunnel: true, python: second, directory: there}
    x-unused: &unused [1]
    hosts:
      - {address: a, directory: own, <<: [*gpu, *far]}
      - {<<: [*far, *gpu], address: b}
    """
    plain = yaml.safe_dump({"hosts": yaml.safe_load(text)["hosts"]})
    assert read(tmp_path, text) == read(tmp_path, plain)
    assert [host.python for host in read(tmp_path, text).hosts] == ["first", "second"]


def test_ipv6_in_brackets(tmp_path):
    typed = "coordinator: [::1]\nhosts:\n- [fe80::2]\n- address: [::3]  # far\n- me@[::4]\n"
    assert read(tmp_path, typed) == read(tmp_path, typed.replace("[", "").replace("]", ""))
    assert parse(["doctor", "--bind", "[::1]"]).bind == "::1"


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (SECRET.encode("utf-16"), "Save it as UTF-8"),
        (SECRET.encode("utf-16-le"), "U+0000. Copy it again, as UTF-8"),
        (f"{SECRET}\u00e9".encode("cp1252"), "Save it as UTF-8"),
        (f"{SECRET}\u200b".encode(), "U+200B"),
        pytest.param(b"x" * 10**6, "more than 8,192 characters", id="size"),
    ],
)
def test_a_bad_secret_file_names_the_cause_and_not_the_secret(tmp_path, content, text):
    (tmp_path / "secret").write_bytes(content)
    with pytest.raises(UsageError, match=re.escape(text)) as refusal:
        secret.read(tmp_path / "secret")
    assert SECRET not in str(refusal.value)


def test_a_secret_of_two_lines_reaches_a_listed_host(tmp_path):
    """As `openssl rand -base64 64` writes it."""
    (tmp_path / "secret").write_text(f"\ufeff{SECRET}\r\n'{SECRET}\r\n")
    far = ["sh", "-c", 'IFS= read -r variables && eval "$variables" && printf %s "$A"']
    out, _ = ssh.start(far, {"A": secret.read(tmp_path / "secret")}, capture=True).communicate(timeout=60)
    assert out.decode() == f"{SECRET}\n'{SECRET}"


@pytest.mark.parametrize("address", ["a:1", "[::1]:2", "10.0.0.1:1337"])
@pytest.mark.parametrize("form", ["http://{}", "HTTP://{}/", "http://{}/?view=a/b:1", "tcp://{}", " {}/ ", "{}?view=1"])
def test_a_url_is_its_address(form, address):
    assert parsing.host_and_port(form.format(address)) == address


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("launch --max-restarts 1e30 a.py", "from 0 to 1,000,000,000"),
        ("launch --join-timeout inf a.py", "a number in [0.001, 1000000]"),
        ("launch --min-ranks 65537 a.py", "from 1 to 65,536"),
        ("launch --bind a:1 a.py", "The port is --port's"),
        ("launch --device 2 a.py", 'Did you mean "--devices"?'),
        ("launch --set a=1 --", "a SCRIPT or -m MODULE must follow"),
        ("join a --set mode=cpu_sync a.py", "Give it to `launch`"),
        ("join a --name \x1b[2J a.py", "printable characters"),
        ("status a \x1b[2J", "not one of its options"),
        pytest.param(f"launch --start {'x' * 10**5} a.py", "invalid choice", id="a long choice"),
        pytest.param(f"launch --cluster {'x' * 10**5} a.py", "too long for a path", id="a long path"),
        pytest.param(f"launch --resume {'x' * 300} a.py", "too long for a path", id="a long name"),
    ],
)
def test_a_bad_option_is_refused_in_short(typed, text, capsys):
    with pytest.raises(SystemExit):
        parse(typed.split())
    assert text in (said := capsys.readouterr().err) and len(said) < 1600 and "\x1b" not in said


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("python a.py", "Leave out `python`"),
        ("pacing.window=2 a.py", "a --set of its own"),
        ("-m a.py", "Leave out -m"),
        ("-m", "names no module"),
        ("-m .a", "names no module"),
    ],
)
def test_a_slip_before_the_script_is_named(typed, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").touch()
    with pytest.raises(UsageError, match=re.escape(text)):
        script.script_command(parse(["launch", *typed.split()]).script)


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
    "text",
    [
        "",
        ":1",
        "a:",
        "a:0",
        "a:65536",
        "a:x",
        "a b:1",
        "https://a:1",
        "http://",
        "/tmp/a",
        "a..b",
        "a:" + "9" * 5000,
        "me@a:1",
        "[::1",
    ],
)
def test_a_bad_address_is_refused(text):
    with pytest.raises(UsageError, match="is not an address"):
        parsing.host_and_port(text)


HERE = "--bind 127.0.0.1 --port 0"


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("launch --devices 1 missing.py", "The script missing.py does not exist"),
        ("launch --devices 1 \x1b[2Jmissing", r"\x1b[2Jmissing does not"),
        ("launch --devices gpu0 train.py", "a list such as cuda:0,cuda:2,cpu"),
        ("launch --devices 1 --start manual --target-ranks 2 train.py", "use --start hybrid"),
        (f"launch {HERE} --devices 0 --join-timeout 0.2 train.py", "Only 0 of at least 1 rank(s) joined"),
        ("join NOBODY --devices 1 train.py", "Pass --secret-file, or set FLODL_SECRET"),
        ("join NOBODY --devices 1 --secret-file train.py --join-timeout 0.2 train.py", "did not answer"),
        ("status NOBODY", "No coordinator answers"),
        ("stop NOBODY --secret-file short", "needs at least 16"),
        ("report .", "has no windows.jsonl"),
    ],
)
def test_a_bad_command_ends_with_the_fix(typed, text, tmp_path, monkeypatch, capfd):
    """The command runs in a fork, which spares it its imports."""

    def command():
        logging.root.handlers.clear()
        output.outlet.cache_clear()
        try:
            main()
        finally:
            output.outlet(output.STDERR).drain()

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FLODL_SECRET", raising=False)
    monkeypatch.setattr(sys, "argv", ["flodl-lightning", *typed.replace("NOBODY", f"127.0.0.1:{free_port()}").split()])
    (tmp_path / "train.py").write_text("print('no Trainer here')")
    (tmp_path / "short").write_text(SECRET[:5])
    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(60)
    process.kill()
    said = capfd.readouterr().err
    may_pass_next_time = "--join-timeout" in typed
    assert process.exitcode in ((75,) if may_pass_next_time else (1, 2)) and text in said
    assert "Traceback" not in said and "\x1b" not in said
