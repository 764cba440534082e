"""The launcher's machine is not special."""

import json
import re
import shlex
import shutil

from rig.processes import free_port
from tests.faults.runs import Run


def saved_step(folder):
    (record,) = folder.rglob("shutdown.ckpt.meta.json")
    return json.loads(record.read_text())["step"]


def test_a_power_cut_costs_no_window_and_another_host_can_take_over(processes):
    run = Run(processes, hold=True, strategy={"pacing": {"window": 2}})  # So a window is committed within three steps.
    options = ("--port", free_port(), "--resume", "run")
    launcher = run.launch(0, *options)
    worker = run.join("worker", 1, "--persist")
    run.trains(launcher, step=3)
    launcher.process.kill()
    worker.says("this host joins by itself")
    first = saved_step(run.folder / "worker")
    assert first > 0

    (run.folder / "notes.jsonl").unlink()
    launcher = run.launch(0, *options)
    launcher.says(f"resuming at step {first} from")
    run.trains(launcher, step=first + 3)
    launcher.process.kill()
    worker.until(lambda: worker.output.count("flodl-lightning launch") == 2, "its second advice")
    worker.process.terminate()
    assert worker.wait() == 143
    second = saved_step(run.folder / "worker")
    assert second > first

    shutil.rmtree(run.folder / "run")
    run.let_go()
    words = shlex.split(re.findall(r"flodl-lightning launch (.*)", worker.output)[-1])
    heir = processes.cli("launch", "--bind", "127.0.0.1", "--port", 0, *words, cwd=run.folder / "worker")
    assert f"resuming at step {second} from" in heir.succeeds()
    run.assert_finished(ranks=1, nominal=1)
