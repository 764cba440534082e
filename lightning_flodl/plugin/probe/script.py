"""The script's process under `probe`: it writes no log or checkpoint, and ends with its first `fit`."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...core.errors import RunAborted
from ...sidecar.config import PROBE
from ..lifecycle.session import Session
from ..lightning import rehearsal
from ..lightning.flavor import Flavor
from . import scratch


def is_probed() -> bool:
    return PROBE in os.environ


def mute_logs(package: str) -> None:
    """Of the logger classes that exist by now."""
    rehearsal.mute_loggers(Flavor(package), scratch.scratch)


def mute(flavor: Flavor, strategy: object) -> None:
    mute_logs(flavor.package)
    rehearsal.mute_checkpoints(type(strategy))


def _exit(session: Session, code: int) -> NoReturn:
    """Not by an exception: a `finally`, an `on_exception` or an exit handler might save or upload the model."""
    with suppress(Exception):
        session.close()
        scratch.remove()
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)


@contextmanager
def ending(session: Session, flavor: Flavor) -> Iterator[None]:
    """Around a Trainer call. Only one that comes before `fit`, and goes well, returns to the script."""
    if session.cohort.joining:
        print("flodl: the probe has begun without this rank. Have it wait, with --min-ranks.", file=sys.stderr)
        _exit(session, 0)
    try:
        yield
    except flavor.tuner_exit:
        if not (session.local or session.slot):
            print("flodl: this host has been measured. The answer is on the launcher's.", file=sys.stderr)
        _exit(session, 0)
    except RunAborted:  # The launcher says why.
        _exit(session, 1)
    except BaseException:
        traceback.print_exc()
        _exit(session, 1)
