"""Buffers come whole from one rank, and only the statistics of norm layers are averaged."""

import torch
from torch import nn

from tests.compat.kit import Net, case, everyone, loader

SLOTS = 12


class Queue(nn.Module):
    """Keys beside the samples that they belong to, and a pointer past the newest."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.full((SLOTS, 4), torch.nan))
        self.register_buffer("halves", torch.full((SLOTS, 4), torch.inf, dtype=torch.bfloat16), persistent=False)
        self.register_buffer("ages", torch.zeros(SLOTS))
        self.register_buffer("samples", torch.full((SLOTS,), -1))
        self.register_buffer("pointer", torch.tensor(0))

    def push(self, keys, samples):
        for key, sample in zip(keys, samples, strict=True):
            at = int(self.pointer)
            self.keys[at], self.halves[at], self.samples[at], self.ages[at] = key, key, sample, self.ages.max() + 1
            self.pointer = (self.pointer + 1) % SLOTS

    def check(self, inputs):
        filled = self.samples >= 0
        keys = inputs.to(self.keys.device)[self.samples[filled]]
        assert self.keys[filled].equal(keys) and self.halves[filled].equal(keys.bfloat16())
        assert self.keys[~filled].isnan().all() and self.halves[~filled].isinf().all()
        assert not filled.any() or (self.ages.argmax() + 1) % SLOTS == self.pointer


@case
def a_queue_is_one_ranks(kit):
    train = loader(96, shuffle=True)

    class Queueing(Net):
        def training_step(self, batch, batch_idx):
            self.queue.check(train.dataset.tensors[0])
            self.queue.push(batch[0][:1], batch[2][:1])
            return super().training_step(batch, batch_idx)

    model = Queueing()
    model.queue = Queue()
    kit.fit(model, train=train, val=None)
    model.queue.check(train.dataset.tensors[0])
    return {"sync": everyone(model.queue.keys.tolist())[0]}


@case
def buffers_that_only_rank_0_writes(kit):
    class Writing(Net):
        own = 0

        def on_train_batch_start(self, *_):
            if self.trainer.is_global_zero:
                self.own += 1
                self.count += 1
                self.total = self.total + torch.tensor(0.25)

    model = Writing()
    model.register_buffer("count", torch.zeros(()))
    model.register_buffer("total", torch.tensor(0.0 if kit.ddp else 0))  # DDP dies of a buffer that changes type.
    slow_first = {"pacing": {"window": 2, "ratios": [1] + [3] * (kit.ranks - 1)}} if kit.windowed else {}
    kit.fit(model, train=loader(96), val=None, elche=slow_first)
    own, count, total = everyone((model.own, float(model.count), float(model.total)))[0]
    assert own == count == 4 * total > 0


@case(ddp=False)
def statistics_of_any_norm_layer_are_averaged(kit):
    class OwnNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(()))
            self.register_buffer("newest", torch.zeros(()))

    class Marking(Net):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            for buffer in (self.net[1].running_mean, *self.norm.buffers()):
                buffer.data.fill_(self.global_rank)
            return loss

    model = Marking()
    model.norm = OwnNorm()
    kit.fit(model, train=loader(96), val=None, max_epochs=1)
    stepped = [rank for rank, steps in enumerate(kit.trace.reports[-1].steps) if steps]
    assert len(stepped) > 1 and model.norm.newest == stepped[0]
    assert model.norm.mean == model.net[1].running_mean[0] == sum(stepped) / len(stepped)
