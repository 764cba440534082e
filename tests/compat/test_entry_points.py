"""Ways of starting that each need a script of their own."""

import os
import re
import threading

import lightning as L
import psutil
import pytest
import torch
from torchmetrics import SumMetric

from lightning_flodl import ElCheEnvironment, ElCheStrategy
from lightning_flodl.core.protocol.messages import Begin
from lightning_flodl.plugin.lifecycle.workers import unshare
from lightning_flodl.rank.link import Link
from rig.processes import ROOT, SECRET, free_port
from tests.compat.kit import Net, loader

CHECKED = """
from tests.compat.kit import Counting, loader

class Checked(Counting):
    def __init__(self, samples: int = 84):
        super().__init__(samples)

    def train_dataloader(self):
        return loader(84)

    def on_train_end(self):
        strategy = self.trainer.strategy
        print(f"RESULT {strategy.mode} {strategy.settings.pacing.window} {self.trainer.world_size} {set(self.counts)}")
"""


def run(processes, script, *arguments):
    (processes.folder / "train.py").write_text(script)
    return processes.python("train.py", *arguments).succeeds()


def test_lightning_cli(processes):
    (processes.folder / "config.yaml").write_text(
        "trainer:\n  devices: 2\n  accelerator: cpu\n  max_epochs: 1\n  strategy:\n"
        "    class_path: lightning_flodl.ElCheStrategy\n"
        "    init_args: {mode: cpu_async, pacing: {window: 3}, resilience: {heartbeat_timeout: 20}}\n"
    )
    script = CHECKED + "from lightning.pytorch.cli import LightningCLI\nLightningCLI(Checked)"
    assert run(processes, script, "fit", "--config", "config.yaml").count("RESULT cpu_async 3 2 {1}") == 2
    assert "lightning_flodl.ElCheStrategy" in (processes.folder / "lightning_logs/version_0/config.yaml").read_text()


def test_hydra(processes):
    (processes.folder / "config.yaml").write_text(
        "trainer:\n  _target_: lightning.Trainer\n  devices: 2\n  accelerator: cpu\n  max_epochs: 1\n"
        "  strategy: {_target_: lightning_flodl.ElCheStrategy, pacing: {window: 3, ratios: [2, 1]}}\n"
    )
    script = CHECKED + (
        "import hydra\n@hydra.main('.', 'config', version_base='1.1')\n"
        "def main(config):\n    hydra.utils.instantiate(config.trainer).fit(Checked())\nmain()"
    )
    assert run(processes, script, "trainer.strategy.pacing.window=2").count("RESULT cpu_cadence 2 2 {1}") == 2
    assert len(list(processes.folder.glob("outputs/*/*"))) == 1


@pytest.mark.parametrize("method", ["spawn", "fork", "forkserver"])
def test_spawn_and_notebook(processes, method):
    script = (
        CHECKED
        + f"""
if __name__ == "__main__":
    import multiprocessing, lightning as L
    from lightning_flodl import ElCheStrategy
    L.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE = {method == "fork"}
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, strategy=ElCheStrategy(start_method="{method}"))
    multiprocessing.set_forkserver_preload(["tests.compat.kit"])
    trainer.fit(model := Checked())
    print("PARENT", set(model.counts), list(trainer.validate(model, loader(20))[0]))
"""
    )
    output = run(processes, script)
    assert output.count("RESULT cpu_cadence None 2 {1}") == 2 and "PARENT {1} ['val']" in output


def test_spawned_ranks_predict_and_abort(processes):
    script = """
import os, signal
import lightning as L, pytest, torch
from lightning_flodl import ElCheStrategy, RunAborted
from tests.compat.kit import Net, loader

class Model(Net):
    def predict_step(self, batch):
        open("predicted", "a").write("".join(f"{index} " for index in batch[2].tolist()))
        return batch[2]

    def on_train_epoch_end(self):
        self.end()

def trainer():
    strategy = ElCheStrategy(start_method="fork")
    return L.Trainer(accelerator="cpu", devices=2, max_epochs=10**6, strategy=strategy, barebones=True)

assert trainer().predict(Model(), loader(21)) is None
assert sorted(map(int, open("predicted").read().split())) == list(range(21))
with pytest.raises(RunAborted, match="`return_predictions` should be set to `False`"):
    trainer().predict(Model(), loader(21), return_predictions=True)
for end, reason in ((lambda: os.kill(os.getpid(), signal.SIGTERM), "sigterm"), (lambda: 1 / 0, "exception")):
    Model.end = staticmethod(end)
    with pytest.raises(RunAborted) as caught:
        trainer().fit(Model(), loader(16))
    print("ABORTED", caught.value.reason, torch.load(caught.value.checkpoint, weights_only=False)["global_step"] > 0)
"""
    assert re.findall("ABORTED (.*)", run(processes, script)) == ["sigterm True", "exception True"]


def test_a_worker_gets_tensors_of_its_own():
    model, callback = Net(), L.Callback()
    model.metric, callback.teacher = SumMetric(), Net()
    model.register_buffer("row", model.net[0].weight.detach()[1])

    def tensors():
        return [*model.parameters(), *model.buffers(), model.metric.sum_value, *callback.teacher.parameters()]

    before = [tensor.share_memory_().clone() for tensor in tensors()]
    unshare([model, callback])
    assert not any(tensor.is_shared() for tensor in tensors()) and all(map(torch.equal, tensors(), before))
    assert model.row.data_ptr() == model.net[0].weight[1].data_ptr()


def set_slurm(monkeypatch, tasks, task):
    job = {"NTASKS": tasks, "NTASKS_PER_NODE": tasks, "PROCID": task, "LOCALID": task, "NODEID": 0, "JOB_NAME": "x"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize(
    ("options", "text"),
    [({"devices": 2}, "devices=2, and SLURM started 1 task"), ({"num_nodes": 2}, "num_nodes=2, and SLURM started all")],
)
def test_slurm_with_too_few_tasks_is_refused(monkeypatch, options, text):
    set_slurm(monkeypatch, tasks=1, task=0)
    with pytest.raises(ValueError, match=text):
        L.Trainer(accelerator="cpu", strategy=ElCheStrategy(), barebones=True, **options).fit(Net(), loader())


def test_a_slurm_task_takes_the_device_that_ddp_takes(monkeypatch):
    set_slurm(monkeypatch, tasks=2, task=1)
    monkeypatch.setattr(L.pytorch.utilities.rank_zero_only, "rank", 0)
    devices = [torch.device("cuda", 3), torch.device("cuda", 2)]
    for kind in (L.pytorch.strategies.DDPStrategy, ElCheStrategy):
        slurm = L.pytorch.plugins.environments.SLURMEnvironment()
        assert kind(parallel_devices=devices, cluster_environment=slurm).root_device == devices[1]


MPI = """
import os, pathlib, pickle
from rig.processes import wait_until

class Comm:
    def __init__(self, rank, size):
        self.Get_rank, self.Get_size, self.calls = lambda: rank, lambda: size, 0

    def everyone(self, value):
        self.calls += 1
        files = [pathlib.Path(f"mpi-{self.calls}-{rank}") for rank in range(2)]
        (draft := pathlib.Path(f"draft-{self.Get_rank()}")).write_bytes(pickle.dumps(value))
        draft.rename(files[self.Get_rank()])
        wait_until(lambda: all(file.exists() for file in files), "the other rank in MPI", 60)
        return [pickle.loads(file.read_bytes()) for file in files]

    def gather(self, value, root):
        return self.everyone(value)

    def bcast(self, value, root):
        return self.everyone(value)[root]

    def Split(self, color):
        return Comm(0, 1)

class MPI:
    COMM_WORLD = Comm(int(os.environ["MOCK_RANK"]), 2)
"""


def test_mpi_across_hosts(processes):
    """Rank 0's host sorts last, so Lightning calls it node 1."""
    (processes.folder / "mpi4py.py").write_text(MPI)
    (about := processes.folder / "mpi4py-4.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: mpi4py\nVersion: 4.0\n")
    script = """
import os, socket, lightning as L
from lightning_flodl import ElCheStrategy
socket.gethostname = lambda: ["localhost", "127.0.0.1"][int(os.environ["MOCK_RANK"])]
trainer = L.Trainer(accelerator="cpu", devices=1, num_nodes=2, max_epochs=1, strategy=ElCheStrategy())
trainer.fit(Checked())
print(f"RANK {trainer.global_rank}")
"""
    (processes.folder / "train.py").write_text(CHECKED + script)
    env = {"FLODL_SECRET": SECRET, "FLODL_PORT": str(free_port())}
    for rank, started in enumerate([processes.python("train.py", env=env | {"MOCK_RANK": each}) for each in "01"]):
        output = started.succeeds()
        assert "RESULT cpu_cadence None 2 {1}" in output and f"RANK {rank}" in output


def test_a_subclass_on_two_hosts_without_asserts(processes):
    script = f"""
import importlib._bootstrap_external as loading, sys
# Only our package needs compiling without asserts. The libraries would take half a minute.
sys.dont_write_bytecode, cached = True, loading.cache_from_source
loading.cache_from_source = lambda path: cached(path, optimization=None if "lightning_flodl" in path else "")
{CHECKED}
import lightning as L
from lightning_flodl import ElCheStrategy

class Mine(ElCheStrategy):
    pass

def passing_on(name):
    return lambda self, *args, **kwargs: getattr(super(Mine, self), name)(*args, **kwargs)

class Logging(Checked):
    def training_step(self, batch, batch_idx):
        self.log("folder", float(len(self.trainer.log_dir)), sync_dist=True)
        return super().training_step(batch, batch_idx)

for name in ("__init__", "setup", "barrier", "broadcast", "reduce", "reduce_boolean_decision", "save_checkpoint"):
    setattr(Mine, name, passing_on(name))
callbacks = [L.pytorch.callbacks.ModelCheckpoint(monitor="val"), L.pytorch.callbacks.EarlyStopping("val")]
L.Trainer(accelerator="cpu", max_epochs=1, strategy=Mine(), callbacks=callbacks).fit(Logging(), None, loader(20))
print("OPTIMIZED", sys.flags.optimize)
"""
    (processes.folder / "train.py").write_text(script)
    port, env = free_port(), {"PYTHONOPTIMIZE": "1", "FLODL_SECRET": SECRET}
    hosts = [
        processes.cli(*words, "--devices", 1, "train.py", env=env)
        for words in (
            ["launch", "--bind", "127.0.0.1", "--port", port, "--min-ranks", 2],
            ["join", f"127.0.0.1:{port}"],
        )
    ]
    for host in hosts:
        output = host.succeeds()
        assert "RESULT cpu_cadence None 2 {1}" in output and "OPTIMIZED 1" in output
    assert len(list(processes.folder.glob("lightning_logs/*/checkpoints/*.ckpt"))) == 1


def test_pytorch_lightning_and_the_registry(processes):
    pytest.importorskip("pytorch_lightning")
    script = """
import sys, lightning_flodl
assert "torch" not in sys.modules
import pytest, torch, pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from lightning_flodl.pytorch_lightning import ElCheStrategy

with pytest.raises(ValueError, match="cpu_async"):
    pl.Trainer(strategy="elche_nccl_async")
with pytest.raises((TypeError, ValueError), match="from lightning_flodl.pytorch_lightning import ElCheStrategy"):
    pl.Trainer(strategy=lightning_flodl.ElCheStrategy())
for name, mode in (("elche", "cpu_cadence"), ("elche_nccl_sync", "nccl_sync")):
    trainer = pl.Trainer(accelerator="cpu", devices=2, max_epochs=1, strategy=name)
    trainer.fit(BoringModel())
    assert type(trainer.strategy) is ElCheStrategy and trainer.strategy.mode == mode
    print(f"STEPS {trainer.global_step}")
"""
    assert run(processes, script).count("STEPS 32") == 4


def test_one_device_is_a_plain_trainer_and_leaves_nothing(tmp_path):
    class Plain(Net):
        def training_step(self, batch):
            return self.loss(batch)

    before = (dict(os.environ), threading.active_count(), psutil.Process().children())
    weights = []
    for strategy in ("auto", "elche", ElCheStrategy("nccl_sync")):
        torch.manual_seed(0)
        model, options = Plain(), {"default_root_dir": tmp_path, "barebones": True, "use_distributed_sampler": False}
        trainer = L.Trainer(accelerator="cpu", devices=1, max_epochs=2, strategy=strategy, **options)
        trainer.fit(model, loader())
        weights.append(model.state_dict())
    torch.testing.assert_close(weights[1], weights[0], rtol=0, atol=0)
    torch.testing.assert_close(weights[2], weights[0], rtol=0, atol=0)
    assert isinstance(trainer.strategy.cluster_environment, ElCheEnvironment) and not torch.distributed.is_initialized()
    assert before == (dict(os.environ), threading.active_count(), psutil.Process().children())


def test_the_readme_example(processes):
    script = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert re.search(r"rank +host +steps +share +steps/s +waiting", run(processes, script))


def test_the_examples_and_the_demo(processes):
    assert "validation loss" in processes.python(ROOT / "examples" / "gpt.py", "--steps", 8).succeeds()
    output = processes.cli("demo", "--batches", 60).succeeds()
    assert "emulated" in output and re.search(r"DDP .* 15 \+ 15\nEl Che .* \d+ \+ \d+\nfast rank alone .* 60", output)


def test_the_mnist_example(processes):
    pytest.importorskip("mlxtend")
    output = processes.python(ROOT / "examples" / "mnist.py", "--epochs", 2, "--slowdown", 2.5).succeeds()
    assert float(re.search(r"accuracy ([\d.]+)%", output)[1]) > 85


@pytest.mark.parametrize(
    ("limits", "shares"),
    [
        ({"max_epochs": 2}, [0, 0.5, 0.5, 1]),
        ({"max_steps": 25}, [0, 0.4, 0.4, 0.8, 0.8, 1]),
        ({"max_steps": 8, "max_epochs": 9, "accumulate_grad_batches": 2}, [0, 0.625, 0.625, 1]),
    ],
)
def test_the_tuner_is_told_how_much_of_the_fit_is_done(tmp_path, monkeypatch, limits, shares):
    sent, stock = [], Link.send
    monkeypatch.setattr(Link, "send", lambda link, message: (sent.append(message), stock(link, message))[1])
    options = {"accelerator": "cpu", "devices": 1, "default_root_dir": tmp_path, "barebones": True}
    L.Trainer(strategy=ElCheStrategy(), **options, **limits).fit(Net(), loader(40))
    assert [share for each in sent if isinstance(each, Begin) for share in each.pace.span] == pytest.approx(shares)
