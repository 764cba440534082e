"""Keeps track of the frozen tensors of a model: those that nobody changes, and that so need no averaging.

They stay out of every buffer, and are watched in case somebody does change them.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping

import torch
from torch import Tensor, nn

from ..core.averaging.layout import STATISTIC
from . import torch_internals
from .tensors import describe, walk

# A smaller buffer costs less to average than to watch, and is likely to change.
LEAST_BUFFER_BYTES = 2**16
# A window's check reads this many bytes of each tensor. Windows 1, 4, 16 and so on read them all.
_GLIMPSE_BYTES = 256
_THOROUGH_EVERY = 4
_ROW = 1021  # Odd, so that a flip of every sign does not cancel out.


def is_opaque(tensor: Tensor) -> bool:
    """Whether a tensor is quantized. Its bytes mean nothing without its own state, so it cannot be copied over."""
    subclass = type(tensor) not in (Tensor, nn.Parameter) and not tensor.is_floating_point()
    return not tensor.requires_grad and (tensor.is_quantized or subclass or hasattr(tensor, "__tensor_flatten__"))


def _plain_parts(tensor: Tensor) -> Iterator[Tensor]:
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        for name in flatten()[0]:
            yield from _plain_parts(getattr(tensor, name))
    else:
        yield (tensor.dequantize() if tensor.is_quantized else tensor).data.as_subclass(Tensor)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def fingerprint(tensor: Tensor) -> str:
    """A short hash of a tensor, from the sums of the rows and of the columns of its bits.

    Those sums are the same on any device, and need no copy.
    """
    hashed = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for data in map(_bytes, _plain_parts(tensor)):
        whole = len(data) - len(data) % (8 * _ROW)
        if whole:
            words = (data.clone() if data.storage_offset() % 8 else data)[:whole].view(torch.int64).view(-1, _ROW)
            hashed.update(torch.cat([words.sum(1), words.sum(0)]).numpy(force=True).data)
        hashed.update(data[whole:].numpy(force=True).data)
    return hashed.hexdigest()[:16]


def candidates(root: nn.Module) -> set[str]:
    statistics = {spec.name for spec in describe(root, None) if spec.kind == STATISTIC}
    return {
        name
        for name, tensor, module, key in walk(root)
        if is_opaque(tensor)
        or key in torch_internals.tables_of(module)[0]
        or (tensor.nbytes >= LEAST_BUFFER_BYTES and name not in statistics)
    }


class Frozen:
    """Watches the tensors that are left out of the average as frozen, and notices when one of them changes.

    `prints` has the fingerprints of those that are as they were. The others are `thawed`, and this rank has taken
    `steps` steps since the first of them thawed.
    """

    def __init__(self, root: nn.Module, names: Collection[str]) -> None:
        self.thawed: set[str] = set()
        self.steps = 0
        self._windows = 0
        self._thorough_at = 1
        self._root = root
        tensors = {name: tensor for name, tensor, *_ in walk(root) if name in names}
        self.prints = {name: fingerprint(tensor) for name, tensor in tensors.items()}
        self.shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.opaque = {name for name, tensor in tensors.items() if is_opaque(tensor)}
        self._bind()
        self._note()

    def tensor(self, name: str) -> Tensor | None:
        table, key = self._places.get(name, ({}, ""))
        return table.get(key)

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in map(self.tensor, self.prints) if tensor is not None]

    def keep(self, names: Collection[str]) -> None:
        """Go on watching only the named tensors and the quantized ones. The rest are in the layout from now on."""
        self.prints = {name: each for name, each in self.prints.items() if name in names or name in self.opaque}
        self.thawed = set()
        self.steps = 0
        self._note()

    def after_window(self, steps: int) -> None:
        """Look for changed tensors, in most windows by their version counters and a few of their values.

        The values are needed because an update through `.data` leaves no mark on a tensor.
        """
        self._windows += 1
        thorough = self._windows >= self._thorough_at
        self._thorough_at *= _THOROUGH_EVERY if thorough else 1
        if thorough or self._marks != self._current_marks() or not all(map(torch.equal, self._seen, self._glimpse())):
            self.check()
        self.steps += steps if self.thawed else 0

    def check(self) -> None:
        self._bind()
        for name, known in list(self.prints.items()):
            if (tensor := self.tensor(name)) is not None and fingerprint(tensor) == known:
                continue
            if tensor is not None and name in self.opaque:
                raise RuntimeError(
                    f"The quantized tensor {name} has changed during the training, and has no average. Keep it "
                    "frozen, and train adapters beside it."
                )
            del self.prints[name]
            self.thawed.add(name)
        self._note()

    def _bind(self) -> None:
        """Look up anew where each tensor is, since a hook may have replaced a whole submodule."""
        self._places: dict[str, tuple[Mapping[str, Tensor | None], str]] = {}
        for name, _, module, key in walk(self._root) if self.shapes else ():
            parameters, buffers, _ = torch_internals.tables_of(module)
            self._places[name] = (parameters if key in parameters else buffers, key)

    def _current_marks(self) -> list[tuple[int, int, int] | None]:
        tensors = (self.tensor(name) for name in self.prints if name not in self.opaque)
        return [None if each is None else torch_internals.marks_of(each) for each in tensors]

    def _glimpse(self) -> list[Tensor]:
        return [torch.cat(views) for views in self._views.values()]

    def _note(self) -> None:
        self._views: dict[torch.device, list[Tensor]] = {}
        for tensor in (self.tensor(name) for name in self.prints if name not in self.opaque):
            if tensor is not None and tensor.is_contiguous():
                data = _bytes(tensor.data)
                start = max(0, len(data) - _GLIMPSE_BYTES) // 2
                self._views.setdefault(data.device, []).append(data[start : start + _GLIMPSE_BYTES])
        self._marks = self._current_marks()
        self._seen = self._glimpse()
