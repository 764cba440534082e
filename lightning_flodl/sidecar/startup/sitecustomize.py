"""Imports lightning_flodl before a rank's script, and takes itself out of the way.

The agent puts this folder first on PYTHONPATH. The import registers the strategy's names and checks the first `fit`.
"""

import importlib
import os
import sys

_, has_more, others = os.environ.pop("PYTHONPATH").partition(os.pathsep)
os.environ.update({"PYTHONPATH": others} if has_more else {})
sys.path.remove(here := os.path.dirname(__file__))
try:
    # The user's own, or the system's. Python takes it in silence if there is none.
    del sys.modules[__name__]
    importlib.import_module(__name__)
finally:
    sys.path.append(os.path.normpath(f"{here}/../../.."))  # The agent may have found the package in its directory.
    importlib.import_module("lightning_flodl")
    sys.path.pop()
