"""Wraps the Trainer's four calls for good, in a process that `launch`, `join` or `probe` has started."""

from collections.abc import Callable

Method = Callable[..., object]


def wrap_calls(trainer_class: type, wrapped: Callable[[Method, str], Method]) -> None:
    """`wrapped` is given each stock method with its name, and returns the method that takes its place."""
    for name in ("fit", "validate", "test", "predict"):
        setattr(trainer_class, name, wrapped(getattr(trainer_class, name), name))
