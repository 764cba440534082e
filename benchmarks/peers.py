"""Other ways to average now and then, as callbacks on ranks whose gradients are not synchronized."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import lightning as L
import torch.distributed as dist
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

PERIOD = 8


class PostLocalSGD(L.Callback):
    """torch's averager, local from the first step."""

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.averager = PeriodicModelAverager(PERIOD)
        self.averager.step = 1  # So that it averages after every eighth step, the last among them.

    def on_train_batch_end(self, trainer: L.Trainer, module: L.LightningModule, *_: Any) -> None:
        self.averager.average_parameters(module.parameters())


class TorchftLocalSGD(L.Callback):
    """Each rank is a replica group, and rank 0 runs the lighthouse."""

    def on_fit_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        from torchft import Manager, ProcessGroupGloo
        from torchft.coordination import LighthouseServer
        from torchft.local_sgd import LocalSGD

        self.lighthouse = None
        if trainer.is_global_zero:
            self.lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=trainer.world_size, quorum_tick_ms=1)
        port = trainer.strategy.broadcast(self.lighthouse and self.lighthouse.address().rpartition(":")[2])
        self.store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        self.manager = Manager(
            ProcessGroupGloo(timedelta(seconds=60)),
            module.load_state_dict,
            module.state_dict,
            min_replica_size=trainer.world_size,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=self.store.port,
            lighthouse_addr=f"http://127.0.0.1:{port}",
            replica_id=f"replica_{trainer.global_rank}",
            hostname="127.0.0.1",
            init_sync=False,
        )
        self.local_sgd = LocalSGD(self.manager, module, trainer.optimizers[0], PERIOD).__enter__()

    def on_fit_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.manager.current_step() != trainer.global_step // PERIOD:
            raise RuntimeError(f"torchft committed only {self.manager.current_step()} averages")
        self.local_sgd.__exit__(None, None, None)
        trainer.strategy.barrier()
        self.manager.shutdown()
        if self.lighthouse is not None:
            self.lighthouse.shutdown()


PEERS = {"post_local_sgd": PostLocalSGD, "torchft": TorchftLocalSGD}
