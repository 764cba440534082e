"""The user's own collectives."""

import pytest
import torch
import torch.distributed as dist
from torchmetrics import MeanMetric

from lightning_flodl import RunAborted
from tests.compat.kit import Net, case, loader


def every_collective(module):
    rank, size, strategy = module.global_rank, module.trainer.world_size, module.trainer.strategy
    own = torch.tensor([rank + 1.0, 2.0])
    total, highest, sent, gathered = own.clone(), own.clone(), own.clone(), torch.zeros(2 * size)
    dist.all_reduce(total)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    dist.broadcast(sent, 1)
    dist.all_gather_into_tensor(gathered, own)
    objects = [None] * size
    dist.gather_object({"rank": rank}, objects if rank == 0 else None)
    letter = own.clone()
    if rank < 2:
        (dist.send if rank else dist.recv)(letter, 1 - rank)
    strategy.barrier()
    tensors = (total, highest, sent, gathered, letter, module.all_gather(own), strategy.reduce(own.clone()))
    votes = [strategy.reduce_boolean_decision(rank == 0, all=every) for every in (True, False)]
    return [[tensor.tolist() for tensor in tensors], objects, strategy.broadcast(f"from {rank}", 1), votes]


@case
def collectives_outside_the_batch_loop(kit):
    class Talking(Net):
        def on_train_epoch_end(self):
            self.results = every_collective(self)

    kit.fit(Talking())
    group, value = dist.new_group([0], backend="gloo"), torch.ones(1)
    dist.all_reduce(value, group=dist.new_group(backend="gloo"))
    return [kit.model.results, every_collective(kit.model), value.item(), dist.get_world_size(group)]


@case(ddp=False)
def collectives_inside_a_window(kit):
    calls = {
        "all_gather": lambda module: module.all_gather(torch.ones(1)),
        "all_reduce": lambda module: dist.all_reduce(torch.ones(1)),
        "barrier": lambda module: module.trainer.strategy.barrier(),
        "broadcast": lambda module: module.trainer.strategy.broadcast(1),
        "a torchmetrics sync": lambda module: module.metric(torch.ones(1, device=module.device)),
    }
    for name, call in calls.items():

        class Talking(Net):
            def training_step(self, batch, batch_idx, call=call):
                call(self)
                return super().training_step(batch, batch_idx)

        model = Talking()
        model.metric = MeanMetric(dist_sync_on_step=True)
        if not kit.windowed:
            assert kit.fit(model, train=loader(24))[-1][2] == 12 // kit.ranks
            continue
        with pytest.raises(RuntimeError, match=f"{name} was called inside a window.*cpu_sync") as caught:
            kit.fit(model)
        assert isinstance(caught.value, RunAborted) or any(entry.name == "training_step" for entry in caught.traceback)


@case(ddp=False)
def a_collective_on_one_rank_is_named(kit):
    class OneSided(Net):
        def on_train_epoch_end(self):
            if self.global_rank == 0:
                self.all_gather(torch.ones(1))

    with pytest.raises(RunAborted, match=r"rank 0 on \S+ is in all_gather at .*collectives.py:\d+"):
        kit.fit(OneSided())
