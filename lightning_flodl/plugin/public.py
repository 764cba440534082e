"""Hands out the public classes of a Lightning class tree, where the system and that Lightning are supported.

Elsewhere our other modules may not even import. A script then gets stand-ins, so that it still runs with another
strategy, and gets one clear error if it builds ours.
"""

import importlib
from typing import NoReturn, cast

from ..core.errors import UsageError
from ..core.version import check_lightning
from ..wire import linux

_MODULES = {"lightning.pytorch": ".for_lightning", "pytorch_lightning": ".for_pytorch_lightning"}


def load(tree: str, name: str) -> type:
    """`ElCheStrategy` or `ElCheEnvironment`, for the tree `lightning.pytorch` or `pytorch_lightning`."""
    package = tree.partition(".")[0]
    try:
        linux.require()
        check_lightning(package.replace("_", "-"), importlib.import_module(package).__version__)
    except UsageError as error:
        return _stand_in(name, str(error))
    return cast(type, getattr(importlib.import_module(_MODULES[tree], __package__), name))


def _stand_in(name: str, refusal: str) -> type:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UsageError(refusal)

    return type(name, (), {"__new__": refuse, "__doc__": refusal})
