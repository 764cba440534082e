"""Changes live objects for a limited time, usually one job.

A mixin is added to an object at run time, so the same one serves both of Lightning's class trees.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import SupportsIndex


class Overrides(ExitStack):
    """A set of temporary changes to objects, classes and modules. Closing it puts everything back."""

    def mix_in(self, owner: object, mixin: type, **parts: object) -> None:
        """Give `owner` a class of its own, with the mixin first. `parts` go on that class, out of the owner's state."""
        base = type(owner)

        def reduce(this: object, protocol: SupportsIndex) -> tuple[object, ...]:
            return own.__new__, (own,), *stock(this, protocol)[2:]

        own = vars(base).get("stock class", base)
        stock: Callable[..., tuple[object, ...] | str] = base.__reduce_ex__
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__}
        inherited = (each for each in mixin.__mro__[1:] if not issubclass(base, each))
        # The first base gives the class its layout in memory, which must stay the owner's.
        bases = (type(base.__name__, (base,), dict(names)), mixin, *inherited, base)
        static = {name: staticmethod(part) for name, part in parts.items()}  # type: ignore[arg-type,var-annotated]
        owner.__class__ = type(base.__name__, bases, names | static | {"__reduce_ex__": reduce, "stock class": own})
        self.callback(setattr, owner, "__class__", base)

    def patch(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until this closes. It suits a name in a module or a class, which no mixin can override."""
        before = vars(owner).get(name) if name in vars(owner) else getattr(owner, name)
        self.callback(partial(setattr, owner, name, before) if name in vars(owner) else partial(delattr, owner, name))
        setattr(owner, name, value)
