"""Tensors of a model's size, other than the model itself, go through the reducers and not the control line."""

import lightning as L
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

from tests.compat.kit import Net, case, everyone, loader, sgd
from tests.support.counting import fingerprint

# A state of less than 1 MiB also goes to the coordinator, for a recovery file.
WIDTH = 520


class Wide(Net):
    def __init__(self):
        super().__init__(norm=False)
        self.net = nn.Sequential(nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))


class TwoOptimizers(Wide):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.make_optimizers = lambda module: [sgd(module.net[:2]), sgd(module.net[2:])]

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()


class KeptAverage(L.Callback):
    def on_fit_start(self, trainer, module):
        self.average = module.net[1].weight.detach().clone()

    def on_train_batch_end(self, trainer, module, *_):
        self.average.lerp_(module.net[1].weight.detach(), 0.1)

    def state_dict(self):
        return {"average": self.average}


class SentSizes(L.Callback):
    """Notes how long each message is that this rank sends in training."""

    def __init__(self):
        self.sizes = []

    def on_train_start(self, trainer, module):
        self._link = trainer.strategy.call.model.reducer.cohort.link
        send = self._link.send
        self._link.send = lambda message: (self.sizes.append(len(repr(message))), send(message))[1]

    def on_train_end(self, *_):
        del self._link.send


@case(ddp=False)
def copies_of_a_model_travel_by_the_reducer(kit):
    sent, kept, averaging = SentSizes(), KeptAverage(), WeightAveraging()
    kit.fit(Wide(), sent, kept, averaging, train=loader(160), val_check_interval=10, elche=kit.uneven())
    copies = everyone((kept.average.cpu(), fingerprint(averaging._average_model)))
    assert all(average.equal(copies[0][0]) and print_ == copies[0][1] for average, print_ in copies)
    kit.fit(TwoOptimizers(), sent, train=loader(40), max_epochs=1, elche=kit.uneven())
    assert sent.sizes and max(sent.sizes) < WIDTH**2 / 4, max(sent.sizes)
