"""Checks that every private name which this package uses exists. The names are read from its code, not from a list."""

import functools
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from .overrides import unsupported

LIBRARIES = ("lightning.fabric", "lightning_fabric", "torch.utils.data", "torch.utils._pytree", "torchmetrics.metric")


def names_in(code: CodeType) -> Iterator[str]:
    """Attributes, imports and definitions, and the names in strings that `getattr` and `Flavor.get` are given."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)
        for each in constant if isinstance(constant, tuple) else (constant,):
            if isinstance(each, str):
                yield each.rpartition(":")[2]


def used() -> set[str]:
    folder = Path(__file__).parent
    loaders = [SourceFileLoader(m.name, str(folder / f"{m.name}.py")) for m in pkgutil.iter_modules([str(folder)])]
    names = {name for each in loaders if (code := each.get_code(each.name)) for name in names_in(code)}
    return {name for name in names if re.fullmatch(r"_[A-Za-z]\w*", name)}


def known(package: str) -> Iterator[str]:
    """What the libraries' modules and classes define, and what their methods set or read."""
    for name, module in list(sys.modules.items()):
        if name.startswith((package, *LIBRARIES)):
            yield from vars(module)
            for kind in (each for each in vars(module).values() if issubclass(type(each), type)):
                for member_name, member in vars(kind).items():
                    yield member_name
                    yield from member.__code__.co_names if type(member) is FunctionType else ()


@functools.cache
def check(package: str) -> None:
    if missing := sorted(used() - set(known(package))):
        raise unsupported(", ".join(missing))
