"""Watches for what makes the user's code depend on DDP's shards, other than a collective call.

A false alarm keeps the validation on DDP's shards, and so costs speed. Whatever cannot be looked through is an alarm.
"""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from inspect import isfunction, unwrap
from numbers import Number
from types import ModuleType

import numpy as np
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ....engine.loaders.sampler import sampler_of
from ....engine.overrides import Overrides
from ....rank.tensors import is_dense
from ...lightning import metrics
from ...lightning.callbacks import Callbacks

# Of a longer container only the length counts, and of a larger array a spread of its values.
_MOST_ITEMS = 1000
_MOST_VALUES = 2**20
_MOST_DEPTH = 32
_MOST_OBJECTS = 100_000
_BATCH_HOOKS = ("validation_step", "on_validation_batch_start", "on_validation_batch_end")
_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "lightning_fabric.", "lightning_flodl.", "logging")
_TORCH_OWN = set(vars(nn.Module())) - {"_modules", "_buffers"}


def _checksum(values: Tensor | np.ndarray) -> float:
    flat = values.reshape(-1)
    flat = flat[:: 1 + len(flat) // _MOST_VALUES]
    return zlib.crc32(flat.tobytes()) if isinstance(flat, np.ndarray) else abs(complex(flat.sum().nan_to_num().item()))


def _parts(value: object, framework: set[str]) -> Iterable[object]:
    # Another kind of mapping may read its values from a file, so only its attributes are looked at.
    if isinstance(value, dict | list | tuple | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return [len(value), *(items if len(value) <= _MOST_ITEMS else ())]
    if isinstance(value, DataLoader | Dataset | type) or type(value).__module__.startswith(_FRAMEWORKS):
        return ()
    if metrics.is_pooled(value) or (callable(value) and not isinstance(value, nn.Module)):
        return ()
    shared = (item for kind in type(value).__mro__ for item in vars(kind).items())
    own = {name: each for name, each in shared if type(each) in (list, dict) and not name.startswith("__")}
    own |= {} if isinstance(value, ModuleType) else getattr(value, "__dict__", {})
    return [each for name, each in own.items() if name not in framework and name not in _TORCH_OWN]


def fingerprint(roots: Iterable[object], framework: set[str]) -> list[object]:
    """A summary of what can be reached from the roots, which changes when the user's code keeps outputs there.

    It leaves out the attributes that the `framework` sets.
    """
    seen: dict[int, object] = {}

    def walk(value: object, depth: int) -> Iterator[object]:
        if value is None or isinstance(value, Number | str | bytes):
            yield value if value == value else "nan"
        elif isinstance(value, Tensor | np.ndarray):
            dense = isinstance(value, np.ndarray) or is_dense(value)
            yield tuple(value.shape) if dense else value.ndim
            yield _checksum(value) if dense and not isinstance(value, nn.Parameter) else 0
        elif id(value) not in seen and depth < _MOST_DEPTH:
            if len(seen) == _MOST_OBJECTS:
                raise OverflowError("There are too many objects to look through.")
            seen[id(value)] = value
            for part in _parts(value, framework):
                yield from walk(part, depth + 1)

    return [each for root in roots for each in walk(root, 0)]


def _outer_variables(owner: object) -> Iterator[object]:
    """The closure variables of the owner's validation batch hooks, and the globals of the files that they stand in."""
    for hook in (unwrap(getattr(type(owner), name, int)) for name in _BATCH_HOOKS):
        if isfunction(hook) and not hook.__module__.startswith(_FRAMEWORKS):
            yield from [value for name, value in hook.__globals__.items() if not name.startswith("__")]
            for cell in hook.__closure__ or ():
                with suppress(ValueError):  # The variable is not set.
                    yield cell.cell_contents


class _LookedAt:
    """Makes a sampler call `tell` whenever one of its attributes is read."""

    tell: Callable[[], None]

    def __getattribute__(self, name: str) -> object:
        type(self).tell()
        return super().__getattribute__(name)


class Watch(Overrides):
    """Watches one validation on DDP's shards, to learn whether later ones may be shared out by speed.

    It has `noticed` if a hook looked at a sampler, or if the batches left outputs behind.
    """

    def __init__(self, callbacks: Callbacks, loaders: Iterable[object], hook: Callable[[], str]) -> None:
        super().__init__()
        self.noticed = False
        self._callbacks = callbacks
        self._hook = hook
        self._before: list[object] | None = None
        for sampler in {id(each): each for each in map(sampler_of, loaders) if each is not None}.values():
            self.mix_in(sampler, _LookedAt, tell=self._on_look)

    def batches_begin(self) -> None:
        if self._before is None and not self.noticed:
            self._before = self._state()

    def batches_end(self) -> None:
        if self._before is not None and not self.noticed and self._before != self._state():
            self.noticed = True
        self._before = None

    def _on_look(self) -> None:
        self.noticed |= bool(self._hook())

    def _state(self) -> list[object]:
        owners, framework = self._callbacks.users_objects()
        try:
            # Hooks in one file share its globals, and each is looked through once.
            outer = {id(each): each for owner in owners for each in _outer_variables(owner)}
            return fingerprint([*owners, *outer.values()], framework)
        except Exception:  # A global may be anything, such as a proxy that raises when it is looked at.
            self.noticed = True
            return []
