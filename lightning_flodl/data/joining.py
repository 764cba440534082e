"""Puts the pieces of a batch, or what a step made of them, together again."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import chain
from numbers import Number
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from torch import Tensor

_USES = "getitem len iter bool float int index array add radd sub rsub mul rmul truediv rtruediv eq ne lt le gt ge"


class Unjoined:
    """Stands in for a value whose pieces cannot be joined. Any use of it calls `refuse`."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self.refuse = refuse

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") or name == "refuse":
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: Sequence[object] = (), _: object = None
    ) -> object:
        return next((each.refuse() for each in args if isinstance(each, cls)), NotImplemented)


for _name in _USES.split():
    setattr(Unjoined, f"__{_name}__", lambda self, *_, **__: self.refuse())


def _has_rows(value: object, size: int) -> bool:
    """Whether it holds an array with a row for each of so many samples, and no array without."""
    if isinstance(value, Tensor | np.ndarray):
        return value.shape[:1] == (size,)
    entries = list(value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ())
    arrays = [each for each in entries if isinstance(each, Tensor | np.ndarray)]
    return all(_has_rows(each, size) for each in arrays) and any(_has_rows(each, size) for each in entries)


def _may_be_field(value: object, size: int) -> bool:
    if isinstance(value, Mapping):
        return any(_may_be_field(each, size) for each in value.values())
    return _has_rows(value, size) or (isinstance(value, list | tuple) and len(value) == size)


def _form(value: object) -> object:
    return type(value), getattr(value, "ndim", None), frozenset(value) if isinstance(value, Mapping) else None


@dataclass(frozen=True)
class Join:
    """Joins the values of a batch's pieces into the value that the whole batch would have given.

    `sizes` counts each piece's samples. A single number must be the same in all pieces of a batch. In outputs it is
    taken for a mean or, if it is an integer, for a count. In predictions it cannot be joined.

    What cannot be joined is passed to `refuse` by its path: at once in predictions, and otherwise when it is used.
    """

    sizes: Sequence[int]
    kind: Literal["batch", "outputs", "predictions"]
    refuse: Callable[[str], NoReturn]

    def __call__(self, parts: Sequence[Any], path: str = "") -> object:
        first = parts[0]
        sizes = self.sizes
        if any(type(part) is not type(first) for part in parts):
            return self._unjoined(path)
        if isinstance(first, Number) or (isinstance(first, Tensor | np.ndarray) and not first.ndim):
            return self._number(parts, path)
        if isinstance(first, Tensor | np.ndarray):
            if any(part.shape != (size, *first.shape[1:]) for part, size in zip(parts, sizes, strict=True)):
                return self._unjoined(path)
            return torch.cat(list(parts)) if isinstance(first, Tensor) else np.concatenate(parts)
        if isinstance(first, list | tuple):
            return self._sequence(parts, path)
        if isinstance(first, MutableMapping) and all(part.keys() == first.keys() for part in parts):
            whole = copy.copy(first)
            for key in first:
                whole[key] = self([part[key] for part in parts], f"{path}[{key!r}]")
            return whole
        if is_dataclass(first):
            whole = copy.copy(parts[0])
            for name in (field.name for field in fields(first)):
                object.__setattr__(whole, name, self([getattr(part, name) for part in parts], f"{path}.{name}"))
            return whole
        same = first is None or (isinstance(first, str) and parts.count(first) == len(parts))
        return first if same else self._unjoined(path)

    def _number(self, parts: Sequence[Any], path: str) -> object:
        first = parts[0]
        dtype = torch.as_tensor(first).dtype
        if self.kind != "outputs" or dtype is torch.bool:
            constant = self.kind != "predictions" and all(part == first for part in parts)
            return first if constant else self._unjoined(path)
        if not dtype.is_floating_point:
            return sum(parts)
        return sum(part * size for part, size in zip(parts, self.sizes, strict=True)) / sum(self.sizes)

    def _is_per_sample(self, parts: Sequence[Any], path: str) -> bool | None:
        """Whether sequences with as many entries as samples have one per sample, and not per field. None if unclear."""
        first = parts[0]
        size = len(parts[0])
        if self.kind == "batch":
            # Inside a batch, a list of three images with three channels is likelier than three fields.
            nested = isinstance(first, tuple) and all(isinstance(each, list | tuple) for each in first) and not path
            return not (nested or ((not path or size <= 2) and all(_has_rows(part, size) for part in parts)))
        if len({_form(each) for each in first if each is not None}) > 1:
            return False
        is_open = isinstance(first, tuple) or all(_may_be_field(each, size) for part in parts for each in part)
        return None if is_open else True

    def _sequence(self, parts: Sequence[Any], path: str) -> object:
        """Joins lists or tuples, which have either an entry per sample or an entry per field."""
        kind = type(parts[0])
        lengths = list(map(len, parts))
        named = hasattr(kind, "_fields")
        alike = len(set(lengths)) == 1
        per_sample = lengths == list(self.sizes) and not named and (not alike or self._is_per_sample(parts, path))
        if per_sample:
            return kind(chain.from_iterable(parts))
        if per_sample is None or not alike:
            return self._unjoined(path)
        joined = [self(field, f"{path}[{number}]") for number, field in enumerate(zip(*parts, strict=True))]
        return kind(*joined) if named else kind(joined)

    def _unjoined(self, path: str) -> Unjoined:
        def refuse() -> NoReturn:
            self.refuse(self.kind + path)

        return refuse() if self.kind == "predictions" else Unjoined(refuse)
