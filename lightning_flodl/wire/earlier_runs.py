"""Keeps a run that stops from saving over another run's shutdown checkpoint, which may be all that is left of it."""

import json
import logging
import posixpath
import re
from collections.abc import Collection

from .files import METADATA

log = logging.getLogger(__name__)


def make_room(path: str, run: str, step: int, resumed: Collection[str] = ()) -> None:
    """If another run's stop is at `path`, rename it. One that this run has `resumed` and got beyond may go."""
    from fsspec import url_to_fs  # Not above, where it would slow the start of every sidecar.

    try:
        system, name = url_to_fs(path)
        facts = json.loads(system.cat_file(name + METADATA))
        writer = str(facts.get("run") or "earlier")
        saved_at = int(facts["step"])
    except Exception:  # There is no stop. Each file system has its own errors for that.
        return
    if writer == run or (writer in resumed and saved_at <= step) or not system.exists(name):
        return
    stem = "shutdown." + re.sub(r"[^\w-]", "_", writer)[:64]
    names = (posixpath.join(posixpath.dirname(name), f"{stem}{f'-{n}' * bool(n)}.ckpt") for n in range(1000))
    aside = next(each for each in names if not system.exists(each))
    system.mv(name, aside)
    system.mv(name + METADATA, aside + METADATA)
    log.warning("%s held step %d of an earlier run, and is kept as %s", path, saved_at, aside)
