"""A host at the far end of a link: it joins a later stage, rides out breaks, and stays for the next run."""

import json
import os
import shutil
import signal
import socket
from contextlib import closing

import pytest
import torch

from rig.processes import CLI, ROOT, free_port
from rig.proxy import Proxy
from tests.faults import runs

# Without this capability, root cannot open the descriptors of a process that is not dumpable either.
NO_PTRACE = ["setpriv", "--bounding-set=-sys_ptrace"] if os.geteuid() == 0 and shutil.which("setpriv") else []


class Stages(runs.Run):
    @property
    def script(self):
        return [ROOT / "tests" / "hosts" / "stages.py", json.dumps(self.spec)]


def test_a_host_joins_a_later_stage_over_a_link_that_breaks(processes):
    strategy = {"averaging": {"wire_dtype": "int4"}, "resilience": {"heartbeat_timeout": 6}}
    run = Stages(processes, hold=True, strategy=strategy)
    launcher = run.launch(1)
    run.trains(launcher)
    with closing(Proxy(int(run.address.rpartition(":")[2]), delay=0.01)) as proxy:
        (theirs := run.folder / "far" / "second" / "checkpoints" / "last.ckpt").parent.mkdir(parents=True)
        theirs.write_text("another experiment")
        limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", *NO_PTRACE, *CLI]
        far = processes.start(
            *limited, "join", f"localhost:{proxy.port}", "--devices", 1, *run.script, cwd=run.folder / "far"
        )
        for fault in (proxy.cut, proxy.forget):
            reached = max(note["step"] for note in run.trains(launcher, ranks=2))
            before = proxy.connections
            fault()
            launcher.until(lambda before=before: proxy.connections >= before + 2, "both lines to connect again")
            run.trains(launcher, ranks=2, step=reached + 12)
        run.let_go()
        assert "is lost" not in launcher.succeeds()
        far.succeeds()
    assert {note["first_stage"] for note in run.notes("first_stage")} == {str(run.folder)}
    near_side, far_side = ({key: note[key] for key in ("between", "step_one")} for note in run.notes("between"))
    assert near_side == far_side and min(run.notes("moments")[1]["moments"]) >= 2
    assert theirs.read_text() == "another experiment"
    ends = run.notes("end")
    assert len(ends) == 2 and len({each for end in ends for each in end["models"]}) == 1 and ends[1]["steps"] > 20


def test_a_host_that_persists_serves_run_after_run(processes):
    run, port = runs.Run(processes, samples=320), free_port()
    host = "::1" if socket.has_dualstack_ipv6() else "127.0.0.1"
    run.address = f"[{host}]:{port}"
    stays = run.join("stays", 1, "--persist")
    launch = ("launch", "--bind", f"[{host}]", "--port", port, "--devices", 0)
    killed = processes.cli(*launch, *run.script)
    killed.says("starting 1 rank(s)")
    killed.process.kill()
    stays.says("this host is out of the run")
    for _ in range(2):
        (run.folder / "notes.jsonl").unlink(missing_ok=True)
        processes.cli(*launch, *run.script).succeeds()
        run.assert_finished(ranks=1, nominal=1)
    stays.process.send_signal(signal.SIGTERM)
    assert stays.wait() == 128 + signal.SIGTERM


def test_too_few_open_files_are_named(processes):
    run = runs.Run(processes)
    limited = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", *CLI]
    processes.start(*limited, "join", f"127.0.0.1:{free_port()}", "--devices", 8, *run.script).fails("ulimit -Hn")


@pytest.mark.long
def test_a_state_above_4_gib_resumes_on_a_second_host(processes):
    run = runs.Run(processes, fenced=False, resume="large.ckpt", strategy={"averaging": {"outer": "restore"}})
    checkpoint = torch.load(ROOT / "tests" / "stored" / "v1" / "checkpoint" / "shutdown.ckpt", weights_only=True)
    checkpoint["cargo"] = [torch.full((2**28,), float(number)) for number in range(4)] + [torch.full((2**24,), 4.0)]
    torch.save(checkpoint, run.folder / "large.ckpt")
    del checkpoint
    assert (run.folder / "large.ckpt").stat().st_size > 2**32
    launcher = run.launch(1, "--min-ranks", 2)
    run.join("far", 1).succeeds(500)
    launcher.succeeds()
    run.assert_finished(ranks=2, nominal=3)
    assert [note["cargo"] for note in run.notes("cargo")] == [[0, 1, 2, 3, 4]] * 2
