"""The public classes, for `lightning.pytorch`."""

from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy

from .environment import EnvironmentBase
from .lightning import reuse
from .lightning.flavor import Flavor
from .strategy import StrategyBase


class ElCheEnvironment(EnvironmentBase, ClusterEnvironment):
    """Tells a rank who it is, under `launch`, torchrun, SLURM or a plain `python train.py`."""

    flavor = Flavor("lightning.pytorch")


class ElCheStrategy(StrategyBase, DDPStrategy):
    """Data-parallel training for ranks of different speeds, which goes on when one is lost."""

    flavor = ElCheEnvironment.flavor
    environment_class = ElCheEnvironment


reuse.install(ElCheStrategy.flavor, ElCheStrategy)
