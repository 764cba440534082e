"""A script with each kind of Trainer call. Its last `fit` raises in its first step."""

import time

import lightning as L
import torch
from torch.utils.data import DataLoader

from lightning_flodl import ElCheStrategy


class Model(L.LightningModule):
    raises = False

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(1, 1)

    def forward(self, batch):
        return self.net(batch).square().mean()

    def training_step(self, batch):
        if self.raises:
            raise ValueError("the <b>cause")
        time.sleep(0.01)
        return self(batch)

    def validation_step(self, batch):
        time.sleep(0.02)
        self.log_dict({"val_size": 1.0, "val_loss": self(batch)})

    def test_step(self, batch):
        self.log("test_loss", self(batch))

    def on_validation_end(self):
        if self.trainer.is_global_zero and not self.trainer.sanity_checking:
            print(f"validated: {self.trainer.callback_metrics['val_loss'].item()}")

    def on_save_checkpoint(self, checkpoint):
        time.sleep(0.2)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def trainer():
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    limits = {"max_epochs": 2, "max_time": {"days": 1}}
    return L.Trainer(accelerator="cpu", devices=2, **limits, strategy=ElCheStrategy(run_dir="run"), **quiet)


if __name__ == "__main__":
    model, data, first = Model(), DataLoader(torch.ones(16, 1)), trainer()
    first.validate(model, data, verbose=False)
    first.fit(model, data, data)
    first.test(model, data, verbose=False)
    first.predict(model, data)
    model.raises = True
    trainer().fit(model, data)
