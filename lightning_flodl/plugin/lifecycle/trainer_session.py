"""Adds to the engine's session what a script's Trainers share: their patches, their files and Lightning's rank."""

from lightning_utilities.core.rank_zero import rank_zero_only

from ...engine.lifecycle import session as sessions
from ...engine.lifecycle.sidecars import Access, Sidecars
from ..checkpoint.spreading import OwnFiles
from ..lightning.flavor import Flavor
from ..patches.script import all_gather
from ..patches.trainer import other_trainers


class TrainerSession(sessions.Session):
    """A session in which each job is a Trainer call.

    It knows whether the first Trainer `began_with_one_device`.
    """

    def __init__(self, access: Access, sidecars: Sidecars | None, patience: float) -> None:
        self.began_with_one_device = False
        self.files = OwnFiles()
        self._flavors = set[Flavor]()
        self._noticed_trees: set[str] = set()
        super().__init__(access, sidecars, patience)
        self.cohort.watchers.insert(0, self._tell_lightning_the_rank)
        self._tell_lightning_the_rank()

    def patch_lightning(self, flavor: Flavor) -> None:
        """The patches stay after the call, for the collectives that a script makes between its Trainer calls."""
        other_trainers.notice_them(self.overrides, self._noticed_trees)
        if flavor not in self._flavors:
            self._flavors.add(flavor)
            all_gather.check(flavor.get(":LightningModule"), self.overrides)

    def _tell_lightning_the_rank(self) -> None:
        rank_zero_only.rank = self.cohort.rank  # type: ignore[attr-defined]


def current() -> TrainerSession | None:
    session = sessions.current()
    return session if isinstance(session, TrainerSession) else None
