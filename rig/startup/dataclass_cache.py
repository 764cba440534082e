"""Keeps the compiled methods of dataclasses on disk, as Python does for modules.

Python writes each such method as text, and compiles it anew in every process. A rank has more than a thousand.
"""

import atexit
import dataclasses
import marshal
import os
import sys
from contextlib import suppress
from pathlib import Path

FILE = Path(__file__).with_name("__pycache__") / f"dataclass_methods.{sys.implementation.cache_tag}"
# The marshalled code for each text.
_compiled = {}


def _read():
    with suppress(OSError, EOFError, ValueError):
        return marshal.loads(FILE.read_bytes())
    return {}


def _write(known_at_start):
    """Of two processes that write at once, one loses its additions. A later process makes them again."""
    if len(_compiled) == known_at_start or sys.dont_write_bytecode:
        return
    with suppress(OSError):
        draft = FILE.with_name(f"{FILE.name}.{os.getpid()}")
        draft.write_bytes(marshal.dumps(_read() | _compiled))
        draft.replace(FILE)


def _exec(text, *namespaces):
    if text not in _compiled:
        _compiled[text] = marshal.dumps(compile(text, "<string>", "exec"))
    exec(marshal.loads(_compiled[text]), *namespaces)


def install():
    _compiled.update(_read())
    atexit.register(_write, len(_compiled))
    dataclasses.exec = _exec
