"""The public classes, for `lightning.pytorch`."""

from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.serialization import add_safe_globals

from .environment import EnvironmentBase
from .lightning.flavor import Flavor
from .strategy import StrategyBase


class ElCheEnvironment(EnvironmentBase, ClusterEnvironment):
    """Tells a rank who it is, under `launch`, torchrun, SLURM or a plain `python train.py`."""

    flavor = Flavor("lightning.pytorch")


class ElCheStrategy(StrategyBase, DDPStrategy):
    """Data-parallel training for ranks of different speeds, which goes on when one is lost."""

    flavor = ElCheEnvironment.flavor
    environment_class = ElCheEnvironment


# A module may keep its Trainer's arguments among its hyperparameters, and so in its checkpoints.
add_safe_globals([ElCheStrategy])
