"""Ways of starting that each need a script of their own."""

import os
import re
import threading

import lightning as L
import psutil
import pytest
import torch

from lightning_flodl import ElCheEnvironment, ElCheStrategy
from lightning_flodl.core.protocol.messages import Begin
from lightning_flodl.rank.link import Link
from rig.processes import ROOT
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


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_spawn_and_notebook(processes, method):
    script = (
        CHECKED
        + f"""
if __name__ == "__main__":
    import lightning as L
    from lightning_flodl import ElCheStrategy
    L.pytorch.trainer.connectors.accelerator_connector._IS_INTERACTIVE = {method == "fork"}
    trainer = L.Trainer(accelerator="cpu", devices=2, max_epochs=1, strategy=ElCheStrategy(start_method="{method}"))
    trainer.fit(model := Checked())
    print("PARENT", set(model.counts), list(trainer.validate(model, loader(20))[0]))
"""
    )
    output = run(processes, script)
    assert output.count("RESULT cpu_cadence None 2 {1}") == 2 and "PARENT {1} ['val']" in output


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
    print("STEPS", trainer.global_step)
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
    assert "emulated" in output and re.search(r"DDP .* 30 \+ 30\nfast rank alone .* 60\nEl Che .* \d+ \+ \d+", output)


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
