"""Several hosts on the loopback interface. These tests never skip."""

import json
import os
import socket
import urllib.request
from contextlib import ExitStack, suppress

import psutil
import pytest

from lightning_flodl.wire.channel import MAGIC
from rig.processes import free_port
from tests.faults.runs import Run

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def state(run, query=""):
    with HTTP.open(f"http://{run.address}/state.json{query}", timeout=10) as response:
        return json.load(response)


def test_manual_start_status_and_strangers(processes):
    run = Run(processes, hold=True, ballast=300_000, strategy={"pacing": {"window": 9}})
    port = free_port()
    run.address = f"127.0.0.1:{port}"
    early = run.join("early", 2)
    early.says("joining")
    overrides = ("--set", "averaging.wire_dtype=bfloat16", "--set", "pacing.window=3")
    launcher = run.launch(1, "--port", port, "--start", "manual", "--min-ranks", 3, "--join-timeout", 60, *overrides)
    launcher.until(lambda: state(run)["phase"] == "staging", "staging")
    wrong = {"FLODL_SECRET": "not the secret of this run"}
    processes.cli("start", run.address, env=wrong).fails("the secret was refused")
    processes.cli("status", run.address, env=wrong).fails("the secret was refused")
    processes.cli("stop", run.address, env={"FLODL_SECRET": run.token}).fails("the secret was refused")
    processes.cli("join", run.address, *run.script, env=wrong).fails("the secret was refused", "FLODL_SECRET")
    processes.cli("launch", "--bind", "127.0.0.1", "--port", port, *run.script).fails(
        "Address already in use", "--port"
    )
    assert state(run)["phase"] == "staging" and not run.notes("arguments")
    processes.cli("start", run.address).succeeds()
    run.trains(launcher, ranks=3, step=4)

    coordinator = psutil.Process(launcher.process.pid)
    before = coordinator.memory_info().rss
    with ExitStack() as stack:
        openings = (b"", os.urandom(64), b"GET /" + b"x" * 2**20, MAGIC + b"\0\1" + os.urandom(32) + b"\xff" * 2**20)
        for opening in openings * 100:
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", port), timeout=10))
            with suppress(ConnectionError):
                stranger.sendall(opening)
        shown = json.loads(processes.cli("status", run.address, "--json").succeeds())
        assert coordinator.memory_info().rss - before < 100 * 2**20
    assert (shown["phase"], [rank["host"] for rank in shown["ranks"]][1:]) == ("training", ["early", "early"])
    assert sum(rank["share"] for rank in shown["ranks"]) == pytest.approx(1)
    assert shown["window_size"] == 3
    assert processes.env["FLODL_SECRET"] not in json.dumps(shown)
    assert state(run) == {"phase": "training"} and state(run, f"?view={run.token}")["hosts"] == shown["hosts"]
    (run.folder / "secret").write_text(processes.env.pop("FLODL_SECRET"))
    told = processes.cli("status", run.address, "--secret-file", "secret").succeeds()
    assert "steps/s" in told and run.link in told
    told = processes.cli("status", run.address).succeeds()
    assert "training" in told and "--secret-file" in told and "early" not in told
    run.let_go()
    assert "is lost" not in launcher.succeeds()
    early.succeeds()
    run.assert_finished(ranks=3, nominal=3)


def test_a_host_that_differs_is_named(processes):
    run = Run(processes)
    launcher = run.launch(1, "--target-ranks", 2, "--start", "hybrid")
    run.spec["samples"] = 1300
    run.join("other", 1).fails()
    launcher.fails("rank 1 on other differs from rank 0", "[1, 1200, 5] for rank 0", "[1, 1300, 5] for rank 1")


def test_a_script_that_asks_for_missing_devices(processes):
    run = Run(processes, trainer={"accelerator": "cuda", "devices": 64})
    run.launch("cpu").fails('use Trainer(accelerator="auto", devices="auto")')
    run.spec["trainer"] = {}
    run.launch("cuda:63").fails("There is no device cuda:63")


def test_torchrun_across_hosts(processes):
    run = Run(processes, mode="nccl_sync", samples=480)
    processes.env["FLODL_PORT"] = str(free_port())
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nnodes",
        2,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        free_port(),
    ]
    nodes = [
        processes.python(*torchrun, "--node-rank", node, "--nproc-per-node", 2 - node, *run.script) for node in (0, 1)
    ]
    for node in nodes:
        node.succeeds()
    run.assert_finished(ranks=3, nominal=3)
