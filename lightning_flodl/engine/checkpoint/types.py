"""Names the types of a checkpoint, of its parts and of its path, and our entries in it."""

import os
from typing import Any

Checkpoint = dict[str, Any]
StateDict = dict[str, Any]  # What an object's `state_dict` returns.
FilePath = str | os.PathLike[str]

# Entries of a checkpoint, under our own key: the run and the fit that wrote it, and the outer step's state.
RUN = "run"
FIT = "fit"
MOMENTUM = "momentum"
OUTER_OPTIMIZER = "outer_optimizer"
# Entries that stand for a recovery file: the tensors that it has restored, and the fingerprints of those it leaves out.
RESTORED = "restored"
FROZEN = "frozen"
