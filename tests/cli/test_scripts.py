"""What a script meets under `launch`: the start of plain `python`, and a terminal."""

import fcntl
import os
import re
import struct
import subprocess
import termios
import threading
from contextlib import suppress

import pytest

from lightning_flodl.sidecar.config import TRAINS_ALONE
from rig.processes import CLI, ROOT, SECRET, free_port, wait_until

HERE = ("--bind", "127.0.0.1", "--port", 0, "--devices", 1)
FACTS = """
import os, sys
own = getattr(sys.modules.get("sitecustomize"), "OWN", None)
print("FACTS", sys.argv, __name__, __spec__ and __spec__.name, sys.path, os.environ.get("PYTHONPATH"), own)
print("ALONE", sys._getframe().f_back is None, "torch" in sys.modules)
"""
MODEL = """
import os, time
from lightning.pytorch import Trainer
from lightning.pytorch.demos.boring_classes import BoringModel

class Model(BoringModel):
    def on_train_batch_end(self, *_):
        while self.global_step == 7 and not os.path.exists("go on"):
            self.trainer.progress_bar_callback.refresh()  # Lightning forgets an update that comes while it draws.
            time.sleep(0.05)

    def on_train_end(self):
        print("TRAINED", type(self.trainer.strategy).__name__)

def trainer(**options):
    return Trainer(accelerator="cpu", devices=1, max_epochs=1, logger=False, enable_checkpointing=False, **options)
"""


@pytest.mark.parametrize(("words", "own"), [(["--", "facts.py", "-m"], True), (["-m", "facts", "--", "a"], False)])
def test_a_script_starts_as_under_python(processes, words, own):
    (processes.folder / "facts.py").write_text(FACTS)
    (site := processes.folder / "site").mkdir()
    (site / "sitecustomize.py").write_text("OWN = 1")
    env = {"PYTHONPATH": os.pathsep.join(map(str, [site] * own + [ROOT]))}
    plain = processes.python(*words, env=env).succeeds().splitlines()
    launched = processes.cli("launch", *HERE, *words, env=env).fails("must train with ElCheStrategy, or in a Cohort")
    assert plain[0].endswith("1" if own else "None")
    assert re.findall(r"(?m)^\[.*?:0\] (.*)", launched) == plain


class Screen:
    """Runs a command at a terminal, and keeps what it writes."""

    def __init__(self, processes, *command, columns=100):
        self._near, far = os.openpty()
        fcntl.ioctl(far, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
        env, self.raw = os.environ | processes.env | {"TERM": "xterm"}, b""
        env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            list(map(str, command)), cwd=processes.folder, env=env, stdin=far, stdout=far, stderr=far
        )
        os.close(far)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with suppress(OSError):
            while data := os.read(self._near, 2**16):
                self.raw += data
        os.close(self._near)

    @property
    def lines(self):
        return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw.decode(errors="replace")).splitlines()

    def end(self):
        self._reader.join(180)
        return self.process.wait(60)


def test_a_script_that_only_names_the_strategy_has_a_moving_bar(processes):
    script = "trainer(strategy='elche', limit_train_batches=9).fit(Model())\ntrainer(max_steps=1).fit(Model())"
    (processes.folder / "train.py").write_text(MODEL + script)
    screen = Screen(processes, *CLI, "launch", *HERE, "train.py")
    bar = re.compile(r"\[.*?:0\] Epoch 0.*━.* 7/9")
    wait_until(lambda: any(map(bar.match, screen.lines)) or screen.process.poll() is not None, "a bar in mid-epoch")
    (processes.folder / "go on").touch()
    assert screen.end() == 0, screen.lines
    assert max(len(line) for line in screen.lines if "━" in line) <= 100
    assert re.findall(r"TRAINED (\w+)", "\n".join(screen.lines)) == ["ElCheStrategy", "SingleDeviceStrategy"]


def test_a_rank_that_is_killed_leaves_the_terminal_in_order(processes):
    script = r"import os; os.write(1, b'\x1b[?25l\r\x1b[2K%d columns' % os.get_terminal_size(1).columns)"
    (processes.folder / "train.py").write_text(f"{script}; os.kill(os.getpid(), 9)")
    screen = Screen(processes, *CLI, "launch", *HERE, "train.py", columns=200)
    assert screen.end() == 75
    prefix, columns = re.search(rb"\x1b\[2K\r\x1b\[K(\[.*?:0\] )(\d+) columns\r\n\x1b\[\?25h", screen.raw).groups()
    assert len(prefix) + int(columns) == 200


def test_a_listed_host_is_told_of_the_launchers_terminal(processes):
    """ssh gives it pipes, as `cat` does here."""
    (processes.folder / "train.py").write_text("import os; print('SIZE', os.get_terminal_size(1).lines, os.isatty(2))")
    far = f'read -r variables; eval "$variables"; {" ".join(map(str, [*CLI, "launch", *HERE]))} train.py 2>&1 | cat'
    code = f"from lightning_flodl.cli import ssh; ssh.start(['sh', '-c', {far!r}], {{}}).communicate()"
    screen = Screen(processes, CLI[0], "-c", code)
    screen.end()
    assert any(line.endswith("SIZE 40 True") for line in screen.lines), screen.lines


def test_our_own_lines_carry_no_escapes_and_tell_why_a_joined_host_failed(processes):
    """A rank's own output stays as it is. This one ends with the words of a refused first fit."""
    (processes.folder / "\x1b[2J.py").write_text(rf"print('\x1b[1mbold'); exit({TRAINS_ALONE!r})")
    processes.env["FLODL_SECRET"], port = SECRET, free_port()
    launcher = processes.cli("launch", "--bind", "127.0.0.1", "--port", port, "--devices", 0, "\x1b[2J.py")
    renamed = r"import socket; socket.gethostname = lambda: 'a\x1b]0;b\a\nc'; import lightning_flodl.__main__"
    joined = processes.python("-c", renamed, "join", f"http://127.0.0.1:{port}/", "--devices", 1, "\x1b[2J.py")
    assert joined.fails("[a?]0;b??c:0] \x1b[1mbold").count("\x1b") == 1
    assert "\x1b" not in launcher.fails(
        "a?]0;b??c joined", r"\x1b[2J.py", 'It trains outside a cohort: use strategy="elche"'
    )
