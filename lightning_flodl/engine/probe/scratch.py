"""Provides the temporary folder that takes what a probed rank would write beside its logs."""

import functools
import os
import tempfile

from ...core.probe.findings import FOLDER


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="flodl-probe-", dir=os.environ.get(FOLDER), ignore_cleanup_errors=True)


def scratch() -> str:
    return _folder().name


def remove() -> None:
    if _folder.cache_info().currsize:
        _folder().cleanup()
