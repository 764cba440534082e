"""Copies a rank's metric states for the coordinator, up to a bounded size, and rebuilds states from the copies.

Tensors go whole with each window. Lists go in pieces, each with the items that are new since the last one.
"""

from dataclasses import dataclass, field

from torch import Tensor

from ...core.protocol.messages import Struct
from ...rank.tensors import is_dense
from ..lightning.metrics import State

# The most that is kept of one metric. An item of a list counts for `ITEM_BYTES` more than its data, for its pickle.
MOST_BYTES = 2**20
ITEM_BYTES = 128


class Copy(Struct):
    """Holds a metric's tensors, and the lengths of its lists. The lists' items travel in a `Piece`."""

    tensors: dict[str, Tensor]
    lengths: dict[str, int]


class Piece(Struct):
    """Holds the items that were added to the metrics' lists since the last backup.

    A key is a metric's name and the name of one of its lists. Its value has the index at which the new items begin, and
    the items.
    """

    items: dict[tuple[str, str], tuple[int, list[Tensor]]]


@dataclass
class _Sent:
    """Records how much of one metric's lists has been sent since the metric was reset."""

    generation: int
    lengths: dict[str, int] = field(default_factory=dict)
    nbytes: int = 0
    too_large: bool = False


def _size(value: object, overhead: int = 0) -> int:
    """Anything but a dense tensor counts as too large, because its size is not known."""
    return value.nbytes + overhead if isinstance(value, Tensor) and is_dense(value) else MOST_BYTES + 1


class Copier:
    """Copies metric states window by window, and takes from their lists only the items that are new.

    Call `begin` for each window, and then `copy` for each metric. The new items of the lists go into `piece`.
    """

    def __init__(self) -> None:
        self.piece = Piece({})
        self._sent: dict[str, _Sent] = {}
        self._outdated_bytes = 0

    def begin(self) -> bool:
        """Returns whether the lists start anew, so that the coordinator can drop their outdated pieces."""
        self.piece = Piece({})
        if self._outdated_bytes <= MOST_BYTES:
            return False
        self._sent = {name: _Sent(each.generation, too_large=each.too_large) for name, each in self._sent.items()}
        self._outdated_bytes = 0
        return True

    def copy(self, name: str, state: State, generation: int) -> Copy | None:
        """None if the state is too large, which it then stays until its `generation` changes."""
        lists = {key: each for key, each in state.items() if isinstance(each, list)}
        tensors = {key: each for key, each in state.items() if not isinstance(each, list)}
        sent = self._sent.setdefault(name, _Sent(generation))
        has_shrunk = any(len(lists.get(key, ())) < length for key, length in sent.lengths.items())
        if sent.generation != generation or has_shrunk:
            self._outdated_bytes += sent.nbytes
            sent = self._sent[name] = _Sent(generation)
        if sent.too_large:
            return None
        new_items = {key: items[sent.lengths.get(key, 0) :] for key, items in lists.items()}
        new_bytes = sum(_size(item, ITEM_BYTES) for items in new_items.values() for item in items)
        if sent.nbytes + new_bytes + sum(map(_size, tensors.values())) > MOST_BYTES:
            sent.too_large = True
            return None
        for key, items in new_items.items():
            if items:
                self.piece.items[name, key] = (sent.lengths.get(key, 0), items)
        sent.lengths = {key: len(items) for key, items in lists.items()}
        sent.nbytes += new_bytes
        return Copy({key: each.clone() for key, each in tensors.items()}, sent.lengths)


def rebuild(copies: dict[str, Copy | None], pieces: list[Piece]) -> dict[str, State | None]:
    """Each metric's state, from its last copy and all pieces in their order."""
    lists: dict[tuple[str, str], list[Tensor]] = {}
    for piece in pieces:
        for place, (start, items) in piece.items.items():
            lists.setdefault(place, [])[start:] = items
    states: dict[str, State | None] = dict.fromkeys(copies)
    for name, copy in copies.items():
        if copy is not None:
            own_lists = {key: lists.get((name, key), [])[:length] for key, length in copy.lengths.items()}
            states[name] = {**copy.tensors, **own_lists}
    return states
