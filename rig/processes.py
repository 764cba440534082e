"""Real processes: bounded waits, and a check that none outlives its run."""

import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "lightning_flodl"]
SECRET = "a secret for tests, long enough"


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while True:
        spent_before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, f"waited {seconds} s for {what() if callable(what) else what}"
        # A costly condition is asked less often, which leaves the cores to the processes that it waits for.
        time.sleep(min(0.2, 0.02 + 30 * (time.thread_time() - spent_before)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Started:
    def __init__(self, command, log, cwd, env):
        self.log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait(self, seconds=180):
        wait_until(lambda: self.process.poll() is not None, lambda: f"the end of:\n{self.output[-6000:]}", seconds)
        return self.process.returncode

    def succeeds(self, seconds=180):
        assert self.wait(seconds) == 0, self.output[-8000:]
        return self.output

    def fails(self, *expected):
        assert self.wait() != 0, self.output[-8000:]
        for text in expected:
            assert text in self.output, self.output[-8000:]
        return self.output

    def until(self, condition, what):
        def met():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"it ended before {what}:\n{self.output[-6000:]}"
            return result

        return wait_until(met, lambda: f"{what}:\n{self.output[-6000:]}")

    def says(self, text):
        self.until(lambda: text in self.output, repr(text))

    def sidecar(self, role):
        return next(child for child in psutil.Process(self.process.pid).children() if role in child.cmdline())


class Processes:
    """Everything started here, and all that it starts, carries a tag in its environment."""

    def __init__(self, folder):
        self.folder = folder
        self.tag = uuid.uuid4().hex
        self.env = {"FLODL_TEST_TAG": self.tag, "OMP_NUM_THREADS": "1"}
        folders = [str(ROOT), os.environ.get("PYTHONPATH"), str(ROOT / "rig" / "startup")]
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        self._started = []

    def defer_imports(self):
        """Halves the start of a rank, which must then compile no model. See the modules in `startup/`."""
        self.env["FLODL_TEST_DEFER_IMPORTS"] = "1"

    def start(self, *command, env=None, cwd=None):
        log = self.folder / f"output-{len(self._started)}.log"
        self._started.append(Started(command, log, cwd or self.folder, os.environ | self.env | (env or {})))
        return self._started[-1]

    def python(self, *arguments, **options):
        return self.start(sys.executable, *arguments, **options)

    def cli(self, *arguments, **options):
        return self.start(*CLI, *arguments, **options)

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FLODL_TEST_TAG") == self.tag and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def none_left(self, seconds=20):
        wait_until(lambda: not self.alive(), lambda: f"the end of {[p.cmdline()[-3:] for p in self.alive()]}", seconds)

    def kill(self):
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()
        for started in self._started:
            started.process.wait()

    def close(self):
        try:
            self.none_left()
        finally:
            self.kill()
