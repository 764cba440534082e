"""Ends a cohort's job together with the script, for a script that has no `with` block."""

import atexit
import os
import sys
from collections.abc import Callable
from types import TracebackType


def close_with_script(close: Callable[[BaseException | None], None], leave: Callable[[], None]) -> None:
    """Call `close` with the script's uncaught error, or with None at its end. If that last call fails, call `leave`."""
    owner = os.getpid()
    show = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            if os.getpid() == owner:
                close(error)
        except BaseException as outcome:
            error = outcome
        if not isinstance(error, SystemExit):
            show(type(error), error, error.__traceback__)

    def at_exit() -> None:
        try:
            if os.getpid() == owner:
                close(None)
        except BaseException as outcome:  # Python would go on to exit with 0.
            on_exception(type(outcome), outcome, None)
            leave()
            sys.stdout.flush()
            os._exit(1)

    sys.excepthook = on_exception
    atexit.register(at_exit)
