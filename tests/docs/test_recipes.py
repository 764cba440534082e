"""The recipes' commands, on real cohorts. CPU ranks stand for the cards."""

import argparse
import inspect
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml

from rig.processes import CLI, ROOT, free_port
from tests.docs.pages import RECIPES, Page, on_loopback
from tests.hosts.test_namespaces import cluster, network  # noqa: F401


def launch(processes, project, words):
    return processes.cli(*on_loopback(words, 0), cwd=project.folder).succeeds(500)


def tools(processes, **scripts):
    """The variables of a shell that finds these commands first, and then ours."""
    (folder := processes.folder / "bin").mkdir()
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    return {"PATH": os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])}


NOTE_ROWS = """
import os, torch

def note(module, inputs):
    if isinstance(module, torch.nn.Embedding) and module.num_embeddings > 50_000:
        open(f"rows-{os.environ['RANK']}", "a").write(f"{len(inputs[0])} ")

torch.nn.modules.module.register_module_forward_pre_hook(note)
"""


@pytest.mark.long
def test_the_fine_tune(processes, project):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    (project.folder / "corpus.txt").write_text(text := inspect.getsource(argparse)[:16_000])
    project.edit("finetune.py", "# finetune.py\n", NOTE_ROWS)
    launch(processes, project, [word.replace("cuda:0,cuda:1", "cpu,cpu") for word in RECIPES.command("finetune.py")])
    rows = [list(map(int, (project.folder / f"rows-{rank}").read_text().split())) for rank in range(2)]
    assert [max(each) for each in rows] == [8, 2]

    base = transformers.AutoModelForCausalLM.from_pretrained(name := "distilbert/distilgpt2")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0].unfold(0, 64, 64)
    assert sum(map(sum, rows)) == len(tokens)
    with torch.no_grad():
        before = base(tokens[:8], labels=tokens[:8]).loss
        after = peft.PeftModel.from_pretrained(base, project.folder / "adapter")(tokens[:8], labels=tokens[:8]).loss
    assert after < before


@pytest.mark.long
def test_the_lora_example(processes):
    pytest.importorskip("peft")
    output = processes.python(ROOT / "examples" / "lora.py", "--steps", 2).succeeds(500)
    assert re.search(r"validation loss [\d.]+ after 2 steps", output)


@pytest.mark.long
def test_a_rented_box(network, cluster, processes, project):  # noqa: F811
    """The box is a network namespace with an sshd, and a home of its own."""
    (home := processes.folder / "home").mkdir()
    config = processes.folder / "ssh_config"
    config.write_text(f"Host rented\n  HostName {network.address(1)}\n{config.read_text()}")
    variables = {**processes.env, "HOME": str(home)}
    project.edit("cluster.yaml", "version: 1\n", f"version: 1\nssh_config: {config}\n")
    project.edit("cluster.yaml", "~/venv/bin/python", f"{sys.executable}\n    env: {variables}")
    project.edit("cluster.yaml", "~/project", str(home / "project"))

    def run(command):
        return processes.start(*network.on(0), *CLI, *RECIPES.command(command, "--cluster"), cwd=project.folder)

    run("doctor").succeeds()
    assert "rented" in run("probe").succeeds()
    reached = 0
    for _ in range(2):
        window = project.trains(launcher := run("launch"), ranks=2)
        assert "rented" in window["hosts"] and window["global_step"] > reached
        project.trains(launcher, ranks=2)
        launcher.process.send_signal(signal.SIGINT)
        launcher.fails("--resume", "cpu_async", "int4")
        reached = project.windows()[-1]["global_step"]
    assert (home / "project" / "train.py").exists() and not (home / "project" / "runs").exists()


SRUN = """
export SLURM_JOB_ID=$PPID SLURM_JOB_NAME=job SLURM_NODELIST=127.0.0.1 SLURM_NTASKS_PER_NODE=1 SLURM_LOCALID=0
for ((node = 0; node < NODES; node++)); do
    SLURM_NNODES=$NODES SLURM_NTASKS=$NODES SLURM_NODEID=$node SLURM_PROCID=$node "$@" &
done
for task in $(jobs -p); do wait $task || exit; done
"""


def sbatch(processes, project, name, **variables):
    """SLURM is emulated, by an `srun` that starts a task for each node. tests/faults has the requeue."""
    nodes = re.search(r"#SBATCH --nodes=(\d+) --ntasks-per-node=1", RECIPES.files[name])[1]
    env = tools(processes, srun=SRUN) | {"NODES": nodes, **variables}
    return processes.start("bash", name, env=env, cwd=project.folder)


@pytest.mark.long
def test_a_slurm_allocation(processes, project):
    project.edit("train.py", "max_epochs=5", "max_steps=20")
    sbatch(processes, project, "train.sbatch", FLODL_PORT=str(free_port())).succeeds()
    assert [len(each["steps"]) for each in project.windows()] == [2] * len(project.windows())
    assert project.windows()[-1]["global_step"] == 20


@pytest.mark.long
def test_a_slurm_job_that_joins(processes, project):
    words = on_loopback(["launch", "--secret-file", "secret", "train.py"], port := free_port())
    project.edit("join.sbatch", "workstation:1337", f"127.0.0.1:{port}")
    project.trains(launcher := processes.cli(*words, cwd=project.folder), ranks=1)
    project.trains(job := sbatch(processes, project, "join.sbatch"), ranks=2)
    (task,) = psutil.Process(job.process.pid).children()[0].children()
    task.terminate()
    assert job.wait() == 143
    project.trains(launcher, ranks=1)
    launcher.process.terminate()
    assert "is lost" not in launcher.fails("--resume")


@pytest.mark.long
def test_hydra(processes, project):
    output = launch(processes, project, [*RECIPES.command("with_hydra.py"), "+trainer.max_steps=20"])
    assert "El Che, cpu_async" in output
    assert (project.windows()[-1]["global_step"], len(project.windows()[-1]["steps"])) == (20, 2)


@pytest.mark.long
def test_lightning_cli(processes, project):
    words = [*RECIPES.command("with_cli.py"), "--trainer.max_steps=20"]
    output = launch(processes, project, [words[0], "--set", "mode=cpu_cadence", *words[1:]])
    assert "El Che, cpu_cadence" in output
    assert (project.windows()[-1]["global_step"], len(project.windows()[-1]["steps"])) == (20, 2)
    (saved,) = project.folder.glob("lightning_logs/*/config.yaml")
    assert yaml.safe_load(saved.read_text())["trainer"]["strategy"]["init_args"]["mode"] == "cpu_async"


WITHOUT_US = """
import sys
sys.modules["lightning_flodl"] = None
import pandas
from pytorch_tabular import TabularModel

table = pandas.read_csv("table.csv")
print("ACCURACY", (TabularModel.load_model("saved").predict(table).target_prediction == table.target).mean())
"""


@pytest.mark.long
def test_pytorch_tabular_saves_a_model_that_loads_without_us(processes, project):
    pytest.importorskip("pytorch_tabular")
    from sklearn.datasets import load_digits

    load_digits(as_frame=True).frame.to_csv(project.folder / "table.csv", index=False)
    launch(processes, project, RECIPES.command("tabular.py"))
    assert len(project.windows()[-1]["steps"]) == 2
    output = processes.python("-c", WITHOUT_US, cwd=project.folder).succeeds()
    assert float(re.search(r"ACCURACY (.*)", output)[1]) > 0.85


@pytest.mark.long
def test_a_librarys_command_line(processes, project):
    pytest.importorskip("chemprop")
    sizes = range(1, 11)
    rows = [f"{'C' * left}{atom}{'C' * right},{left + right}\n" for left in sizes for right in sizes for atom in "ONS"]
    (project.folder / "molecules.csv").write_text("smiles,carbons\n" + "".join(rows))
    name, value = re.search(r"^(\w+)=(\w+) flodl-lightning .* chemprop ", RECIPES.text, re.MULTILINE).groups()
    processes.env[name] = value
    launch(processes, project, RECIPES.command("chemprop"))
    assert len(project.windows()[-1]["steps"]) == 2
    assert (project.folder / "model/model_0/best.pt").exists()
    predictions = (project.folder / "model/model_0/test_predictions.csv").read_text().splitlines()[1:]
    assert len(predictions) == len(rows) // 10


def test_an_old_card_joins_and_takes_its_batches_in_pieces(processes, project):
    """Both hosts have the same torch here. The script also has the guide's callback."""
    (callback,) = (block for block in Page("guide.md").blocks("python") if "on_window_end" in block)
    project.edit("train.py", "# train.py\n", callback)
    project.edit("train.py", "max_epochs=5", "max_steps=10, limit_val_batches=0, callbacks=PrintSteps()")
    project.edit("train.py", "        logits = ", "        print('ROWS', len(batch))\n        logits = ")
    port = free_port()

    def run(*having):
        words = [word.replace("cuda:0", "cpu") for word in RECIPES.command(*having, "cuda:0")]
        return processes.cli(*on_loopback(words, port), cwd=project.folder)

    launcher = run("launch")
    launcher.says("to add a host")  # It has made the secret.
    joiner = run("join")
    assert set(re.findall(r"ROWS (\d+)", launcher.succeeds())) == {"32"}
    assert set(re.findall(r"ROWS (\d+)", joiner.succeeds())) == {"8"}
    assert project.windows()[-1]["hosts"][1] == "oldcard"
    assert re.search(r"At step 10, the ranks had taken \(\d+, \d+\) steps", launcher.output)


DIES_ONCE = """
import os, lightning

class DiesOnce(lightning.Callback):
    def on_train_batch_start(self, trainer, *_):
        print("STEP", int(trainer.global_step), flush=True)
        if trainer.global_step == 15 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), 9)
"""


def restarting(processes, project, **scripts):
    return processes.start("bash", "restart.sh", env=tools(processes, sleep="", **scripts), cwd=project.folder)


def test_a_launcher_restarts_after_its_only_rank_is_killed(processes, project):
    project.edit("train.py", "# train.py\n", DIES_ONCE)
    project.edit("train.py", "max_epochs=5", "max_steps=20, limit_val_batches=0, callbacks=DiesOnce()")
    options = "--bind 127.0.0.1 --port 0 --devices cpu --set pacing.align_every=10"
    project.edit("restart.sh", "flodl-lightning launch", f"{shlex.join(CLI)} launch {options}")
    output = restarting(processes, project).succeeds()
    assert output.count("the run was cut short") == 1
    steps = list(map(int, re.findall(r"STEP (\d+)", output)))
    resumed_at = steps[16]
    assert resumed_at >= 10 and steps == [*range(16), *range(resumed_at, 20)]


@pytest.mark.parametrize(("code", "tries"), [(1, 1), (3, 1), (130, 1), (143, 1), (75, 20)])
def test_a_launcher_restarts_only_if_it_was_cut_short_and_not_for_ever(processes, project, code, tries):
    loop = restarting(processes, project, **{"flodl-lightning": f"echo TRY; exit {code}"})
    assert (loop.wait(), loop.output.count("TRY")) == (code, tries)
