"""A CPU rank and a GPU rank, in either order: `python -m tests.support.mixed_devices cpu,cuda:0 16-mixed`."""

import sys

import lightning as L
import torch
import torch.distributed as dist

from lightning_flodl import ElCheStrategy
from tests.compat.kit import Counting, loader

DEVICES = sys.argv[1].split(",")


class Model(Counting):
    def on_train_epoch_end(self):
        assert str(self.device) == DEVICES[self.global_rank]
        own = torch.full((2,), float(self.global_rank + 1), device=self.device)
        assert self.all_gather(own).tolist() == [[1, 1], [2, 2]]
        gathered = [None, None]
        dist.all_gather_object(gathered, {"own": own})
        assert [each["own"].tolist() for each in gathered] == [[1, 1], [2, 2]]
        for source in (0, 1):
            sent = self.trainer.strategy.broadcast({"own": own}, source)["own"]
            assert sent.tolist() == [source + 1] * 2
            assert self.device.type == "cuda" or sent.device.type == "cpu"
        dist.all_reduce(own)
        assert own.tolist() == [3, 3] and own.device == self.device
        sys.stdout.write(f"{self.device} is done\n")


if __name__ == "__main__":
    strategy = ElCheStrategy(parallel_devices=DEVICES)
    trainer = L.Trainer(strategy=strategy, max_epochs=1, precision=sys.argv[2], logger=False, enable_progress_bar=False)
    trainer.fit(Model(64, 1), loader(64))
