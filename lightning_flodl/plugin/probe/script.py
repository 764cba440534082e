"""Changes the script's Trainers under `probe`: none writes a log or a checkpoint, and the first `fit` ends the script.

These changes to Lightning's classes are never undone. They are made only in a process that `probe` has started.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ...engine.lifecycle.session import Session
from ...engine.probe import measuring, process
from ...engine.probe.process import is_probed as is_probed
from ...engine.probe.scratch import scratch
from ..lightning.flavor import Flavor
from ..lightning.tuner import only_tunes
from ..lightning.types import Trainer
from ..patches.trainer import dry_run
from ..patches.trainer.calls import wrap_calls

# The Trainer calls that are running, the script's own first. A hook may make more, whose errors are its own to handle.
_calls: list[str] = []


def take_over(package: str) -> None:
    """Patch Lightning's classes as soon as it is imported, since a script may log before it builds its Trainer."""
    flavor = Flavor(package)
    dry_run.mute_loggers(flavor, scratch)
    dry_run.move_checkpoints(flavor, scratch)
    dry_run.before_exception_hooks(flavor, _fail_unless_nested)
    wrap_calls(flavor.get(":Trainer"), functools.partial(_probed, flavor=flavor))


def _fail_unless_nested(error: BaseException) -> None:
    if len(_calls) <= 1:
        process.fail(error)


def _probed(stock: Callable[..., object], name: str, flavor: Flavor) -> Callable[..., object]:
    @functools.wraps(stock)
    def call(self: Trainer, *args: object, **kwargs: object) -> object:
        is_last = name == "fit" and not _calls and not only_tunes(self)
        if not _calls:
            process.take_signals()
        _calls.append(name)
        try:
            dry_run.mute_trainer(self, flavor, scratch, fits=name == "fit")
            result = stock(self, *args, **kwargs)
        except BaseException as error:
            _fail_unless_nested(error)
            raise
        finally:
            _calls.pop()
        if is_last:
            process.end(0)
        return result

    return call


def mute(flavor: Flavor, strategy: object) -> None:
    """A Trainer with this strategy has been built. The script may have defined more loggers by now."""
    dry_run.mute_loggers(flavor, scratch)
    dry_run.mute_checkpoints(type(strategy), flavor)


@contextmanager
def ending(session: Session, flavor: Flavor) -> Iterator[None]:
    """Encloses a Trainer call in the cohort, and ends the process after a `fit` or an error.

    Only a call that comes before `fit`, and goes well, returns to the script.
    """
    measuring.begin(session)
    try:
        yield
    except flavor.tuner_exit:
        measuring.end(session)
    except BaseException as error:
        process.fail(error)
