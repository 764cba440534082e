"""Shortens the start of the processes that tests and benchmarks run, which is mostly imports."""

import gc
import os

import dataclass_cache
from wrapt import register_post_import_hook

_USUAL = gc.get_threshold()


def _imported(_):
    """Nothing that a library imports is garbage, so no collection needs to look at it."""
    gc.freeze()
    gc.set_threshold(*_USUAL)


gc.set_threshold(2_000_000)
for name in ("lightning", "pytorch_lightning"):
    register_post_import_hook(_imported, name)
dataclass_cache.install()

if os.environ.get("FLODL_TEST_DEFER_IMPORTS"):
    import deferred_compiler
    import deferred_modules

    if deferred_modules.is_known_build():
        deferred_compiler.install()
        deferred_modules.install()

if os.environ.get("FLODL_TEST_SKIP_FSYNC"):
    os.fsync = lambda descriptor: None
