"""Names the types of a checkpoint and of its path."""

import os
from typing import Any

Checkpoint = dict[str, Any]
FilePath = str | os.PathLike[str]
