"""Makes torch and PyYAML, which go by exact types, treat our subclasses of `int` as plain numbers."""

# ruff: noqa: SLF001
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import yaml
from lightning_utilities.core.apply_func import apply_to_collection
from wrapt import register_post_import_hook


def _holds(value: object, kind: type) -> bool:
    """Whether the value is of this kind, or holds such a one at any depth.

    Any `torch.save` in the process comes through here, so it must cope with containers that hold themselves.
    """
    waiting = [value]
    seen: set[int] = set()
    while waiting:
        each = waiting.pop()
        if isinstance(each, kind):
            return True
        if isinstance(each, dict | list | tuple) and id(each) not in seen:
            seen.add(id(each))
            waiting += [*each, *each.values()] if isinstance(each, dict) else each
    return False


def _plain(value: object, kind: type[int]) -> object:
    """The value with plain ints for numbers of this kind. Only the containers that hold such a number are copied."""
    if not _holds(value, kind):
        return value
    if isinstance(value, dict):
        pairs = [(_plain(key, kind), _plain(each, kind)) for key, each in value.items()]
        copied = value.copy()
        copied.clear()
        copied.update(pairs)
        return copied
    if type(value) in (list, tuple):
        return type(value)(_plain(each, kind) for each in value)  # type: ignore[call-arg,attr-defined]
    return apply_to_collection(value, kind, int)


@functools.cache
def register(*kinds: type[int]) -> None:
    """Have `torch.compile`, `torch.save` and PyYAML take these classes for `int`. The first is the others' base.

    This lasts beyond the Trainer call, as such a number may be stored anywhere. A number's `compiled` method is called
    when the compiler takes it.
    """

    def teach_compiler(builder: ModuleType) -> None:
        def as_plain(of: Any, number: Any) -> object:
            """Give the compiler `real`, the plain number, in its guards too, or it compiles anew for each value."""
            number.compiled()
            return type(of)(of.tx, builder.AttrSource(of.source, "real"))(number.real)

        for kind in kinds:
            for numpy in (True, False):
                builder.VariableBuilder._type_dispatch_impl(numpy)[kind] = as_plain

    register_post_import_hook(teach_compiler, "torch._dynamo.variables.builder")
    # They pickle as a call of `int`, which `torch.load(weights_only=True)` refuses.
    stock: Callable[..., None] = torch.serialization._save
    torch.serialization._save = lambda value, *args, **kwargs: stock(_plain(value, kinds[0]), *args, **kwargs)
    for dumper in (yaml.SafeDumper, yaml.Dumper):
        dumper.add_multi_representer(kinds[0], yaml.SafeDumper.represent_int)
