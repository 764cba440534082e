"""Changes to live objects that last for one Trainer call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: Any) -> Any:
        """Set an attribute of an instance, class or module. Returns what it replaces."""
        replaced, own = getattr(owner, name), vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(lambda: delattr(owner, name) if own is _ABSENT else setattr(owner, name, own))
        return replaced

    def subclass(self, owner: Any, **members: Any) -> None:
        """Override in a class of the instance's own: for properties, and to stay out of its state."""
        base = type(owner)
        owner.__class__ = type(base.__name__, (base,), {"__module__": base.__module__, **members})
        self._undo.append(lambda: setattr(owner, "__class__", base))

    def shadow(self, owner: Any, name: str, value: Callable[[], Any]) -> None:
        """Make a property return `value()` whenever that is not None."""
        original = getattr(type(owner), name).fget

        def read(this: Any) -> Any:
            shown = value()
            return original(this) if shown is None else shown

        self.subclass(owner, **{name: property(read)})

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
