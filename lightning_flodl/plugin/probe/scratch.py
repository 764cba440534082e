"""The folder that takes what a probed rank would write beside its logs."""

import functools
import tempfile


@functools.cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="flodl-probe-", ignore_cleanup_errors=True)


def scratch() -> str:
    return _folder().name


def remove() -> None:
    _folder().cleanup()
