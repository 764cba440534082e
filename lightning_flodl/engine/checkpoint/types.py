"""Names the types of a checkpoint, of its parts and of its path."""

import os
from typing import Any

Checkpoint = dict[str, Any]
StateDict = dict[str, Any]  # What an object's `state_dict` returns.
FilePath = str | os.PathLike[str]
