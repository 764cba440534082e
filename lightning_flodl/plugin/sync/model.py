"""The Trainer's module as the cohort's one model, with the reducer that its mode averages by."""

from functools import partial

from torch import Tensor, nn

from ...core.options import Settings
from ...rank.cohort import Cohort, Record
from ...rank.group_reducer import GroupReducer
from ...rank.model import OneModel
from ...rank.peer_group import PeerGroup
from ...rank.reducer import Reducer
from ...rank.shared_reducer import SharedReducer
from ..lightning.types import Trainer


class HooksRan(Record):
    since_average: bool


class MovingAverage(Record):
    state: dict[str, Tensor]


def _moving_average(module: nn.Module) -> MovingAverage:
    return MovingAverage({name: tensor.cpu() for name, tensor in module.state_dict().items()})


class CohortModel(OneModel):
    def __init__(self, trainer: Trainer, cohort: Cohort, settings: Settings, far_address: str) -> None:
        device = trainer.strategy.root_device
        if settings.nccl:
            timeouts = (max(20.0, 1.5 * settings.resilience.heartbeat_timeout), settings.stall_timeout)
            reducer: Reducer = GroupReducer(cohort, device, PeerGroup(cohort, device, far_address, timeouts))
        else:
            reducer = SharedReducer(cohort, device, in_place=not settings.asynchronous)
        momentum = trainer.state.fn == "fit" and settings.outer.has_momentum
        super().__init__(trainer.lightning_module, reducer, momentum=momentum)
        self.settings, self._trainer = settings, trainer

    def momentum(self) -> Tensor | None:
        return self.reducer.momentum() if self.loaded_momentum is None else self.loaded_momentum

    def unify_trained(self) -> None:
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        self.unify({id(parameter) for group in groups for parameter in group["params"]})

    def after_segment(self, moving_averages: list[nn.Module], *, hooks_ran_since: bool) -> None:
        cohort = self.reducer.cohort
        ranks = cohort.exchange(HooksRan(hooks_ran_since or self.reducer.tensors.outgrown))
        if any(each.since_average for each in ranks.values()):
            self.unify_trained()
        for module in moving_averages if not self.settings.sync and cohort.size > 1 else ():
            module.load_state_dict(cohort.share(MovingAverage, partial(_moving_average, module)).state)

    def forget_optimizer_state(self) -> None:
        for optimizer in self._trainer.optimizers:
            optimizer.state.clear()
            optimizer.zero_grad()
