"""Every module here registers its cases as it is imported."""

import importlib
import pkgutil

from tests.compat.kit import CASES as CASES

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
