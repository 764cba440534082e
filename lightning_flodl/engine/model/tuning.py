"""Tells a joining rank what hooks have frozen and unfrozen over the epochs.

No checkpoint has that, and a joining rank has missed those hooks.
"""

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from ...core.protocol.messages import Struct
from .moments import Groups

_SWITCHES = ("training", "track_running_stats")


class Tuning(Struct):
    """Records which parameters are trainable, which modules are in training mode, and what each optimizer holds.

    `groups` names the parameters in each group of each optimizer, with None for one that is not the module's.
    """

    trainable: dict[str, bool]
    switches: dict[str, dict[str, bool]]
    groups: list[Groups]

    @classmethod
    def of(cls, module: nn.Module, optimizers: Sequence[Optimizer]) -> "Tuning":
        names = {parameter: name for name, parameter in module.named_parameters()}
        return cls(
            {name: parameter.requires_grad for parameter, name in names.items()},
            {name: {s: vars(each)[s] for s in _SWITCHES if s in vars(each)} for name, each in module.named_modules()},
            [[list(map(names.get, group["params"])) for group in each.param_groups] for each in optimizers],
        )

    def apply(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        """Set the recorded flags and groups. The groups' options come with the optimizers' states."""
        parameters = dict(module.named_parameters())
        for name, parameter in parameters.items():
            parameter.requires_grad_(self.trainable.get(name, parameter.requires_grad))
        for name, each in module.named_modules():
            vars(each).update(self.switches.get(name, {}))
        for optimizer, own, groups in zip(optimizers, self.of(module, optimizers).groups, self.groups, strict=False):
            if groups != own and all(name in parameters for group in groups for name in group):
                optimizer.param_groups[:] = [
                    {**optimizer.defaults, "params": [parameters[str(name)] for name in group]} for group in groups
                ]
