"""Finds a script's torchmetrics objects, and names each by the way that leads to it.

A lost rank's metric has to be matched with a survivor's. Where the script holds it is the same on every rank, while
the order in which metrics are made or first updated may depend on the rank and on its batches. The search only reads.
A metric that it misses gets a warning if a rank is lost, so a miss is never silent.
"""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import NamedTuple, cast

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchmetrics import Metric, MetricCollection

# A longer container holds data, and is not searched.
MOST_ITEMS = 2000
MOST_OBJECTS = 200_000
_LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_flodl", "logging"}
# The functions and classes of these packages hold no metric of the script's.
_LIBRARIES = {*_LIGHTNING, *sys.stdlib_module_names, "torch", "torchmetrics", "numpy"} - {"__main__"}
_PLAIN = (type(None), int, float, str, bytes, Tensor, DataLoader, Dataset)
_TORCH_OWN = set(vars(nn.Module()))
# Each metric has its own wrappers of these methods, which only lead back to it.
_METRIC_OWN = {"update", "compute"}

Parts = Iterator[tuple[str, object]]


class _Globals(NamedTuple):
    """The global variables of one file."""

    variables: Mapping[str, object]


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_lightnings(kind: type) -> bool:
    """Whether the class is Lightning's, ours or `logging`'s. That covers the metrics that sum what is logged."""
    return _package(kind.__module__) in _LIGHTNING


def _closure_of(function: FunctionType) -> Parts:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            yield f".{name}", cell.cell_contents


def _is_the_scripts(variables: Mapping[str, object]) -> bool:
    """Whether these globals are of one of the script's own files. A large library's lead on to all of it."""
    is_installed = any(folder in str(variables.get("__file__")) for folder in ("site-packages", "dist-packages"))
    return not is_installed and _package(variables.get("__name__")) not in _LIBRARIES


def _attributes_of(value: object) -> Parts:
    """An object's attributes and its class, read without running any of the object's own code."""
    kind = type(value)
    attributes = {}
    with suppress(AttributeError, TypeError):
        attributes = dict(object.__getattribute__(value, "__dict__"))
    if issubclass(kind, nn.Module):
        children = attributes.get("_modules", {})
        passed_by = _TORCH_OWN | _METRIC_OWN if issubclass(kind, Metric) else _TORCH_OWN
        attributes = children | {name: each for name, each in attributes.items() if name not in passed_by}
    for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
        if isinstance(slot, MemberDescriptorType):
            with suppress(AttributeError):
                attributes[name] = slot.__get__(value)
    yield from ((f".{name}", each) for name, each in attributes.items())
    yield "", kind


def _parts(value: object) -> Parts:
    """What a value holds, each with the text that adds to the value's name."""
    kind = type(value)
    if kind is _Globals:
        yield from (
            (f".{name}", each) for name, each in cast(_Globals, value).variables.items() if not name.startswith("__")
        )
    elif kind is FunctionType:
        function = cast(FunctionType, value)
        yield from _closure_of(function)
        if _is_the_scripts(function.__globals__):
            yield ".defaults", function.__defaults__
    elif kind in (MethodType, staticmethod, classmethod, property, partial):
        for name in ("__self__", "__func__", "fget", "func", "args", "keywords"):
            yield f".{name}", getattr(value, name, None)
    elif issubclass(kind, type):
        for base in cast(type, value).__mro__:
            if _package(base.__module__) not in _LIBRARIES:
                yield from ((f".{name}", each) for name, each in vars(base).items())
    elif issubclass(kind, dict):
        items = dict.items(cast(dict[object, object], value))
        for key, each in items if len(items) <= MOST_ITEMS else ():
            if isinstance(key, str | int | Enum | tuple):  # Another key may be spelled with its address.
                yield f"[{key!r}]", each
    elif kind in (list, deque) or issubclass(kind, tuple):
        entries = cast(list[object], value)
        yield from ((f"[{place}]", each) for place, each in enumerate(entries if len(entries) <= MOST_ITEMS else ()))
    elif not issubclass(kind, ModuleType):
        yield from _attributes_of(value)


def _globals_behind(value: object) -> Mapping[str, object] | None:
    """The globals that a function or a module of the script's own leads to."""
    if type(value) not in (FunctionType, ModuleType):
        return None
    variables = value.__globals__ if isinstance(value, FunctionType) else vars(value)
    return variables if _is_the_scripts(variables) else None


def find_metrics(roots: Mapping[str, object]) -> Iterator[tuple[str, Metric | MetricCollection]]:
    """Each metric and collection that the roots lead to, by its shortest name first. Lightning's are passed by.

    Globals are searched only when nothing nearer is left, since they lead to much that is no part of the model. They
    are named by their file, and not by the function that led there, which one rank alone may have.
    """
    waiting = deque(roots.items())
    files: dict[str, _Globals] = {}
    seen = {id(root): root for root in roots.values()}

    def note_globals_behind(value: object) -> None:
        variables = _globals_behind(value)
        if variables is not None and id(variables) not in seen:
            seen[id(variables)] = variables
            # A spawned rank runs the script under another name.
            files[str(variables.get("__name__")).replace("__mp_main__", "__main__")] = _Globals(variables)

    note_globals_behind(sys.modules.get("__main__"))
    while (waiting or files) and len(seen) < MOST_OBJECTS:
        name, value = waiting.popleft() if waiting else (min(files), files.pop(min(files)))
        note_globals_behind(value)
        for step, part in list(_parts(value)):
            kind = type(part)
            if issubclass(kind, _PLAIN) or is_lightnings(kind):
                continue
            path = (name + step).removeprefix(".")
            if issubclass(kind, Metric | MetricCollection):
                yield path, cast(Metric | MetricCollection, part)
            if id(part) not in seen:
                seen[id(part)] = part
                waiting.append((path, part))
