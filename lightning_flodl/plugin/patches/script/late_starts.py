"""Runs the start hooks that act only on rank 0 again when another rank becomes rank 0.

That rank's later hooks rely on what the start hooks set up, such as a file to write to. Such a hook is told by its
decorator or by its source. If one is missed, those later hooks fail with their own error, and the run stops with a
save. Once training has begun, what a late hook does to the model, the optimizers or the random numbers is undone.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from lightning_utilities.core.rank_zero import rank_zero_only

from ....data.randomness import put_back
from ....engine.model.keeping import keeping
from ....engine.overrides import Overrides
from ...lightning import types as pl

FOR_THE_CALL = ("setup", "on_fit_start")
STAGES = ("train", "validation", "test", "predict")
STARTS = (*FOR_THE_CALL, *(f"on_{stage}{part}_start" for stage in STAGES for part in ("", "_epoch")))
DECORATED = rank_zero_only(print).__code__
IS_ZERO = re.compile(r"[\w.]+\.(is_global_zero|global_rank == 0)( and .*)?")
IS_OTHER = re.compile(r"(not [\w.]+\.is_global_zero|[\w.]+\.global_rank( [!>]=? 0)?)( or .*)?")


def only_on_rank_zero(hook: Callable[..., object]) -> bool:
    """Whether a hook acts only on rank 0, as told by its decorator or by an `if` that guards its whole body."""
    code = getattr(hook, "__code__", None)
    if code is None or code is DECORATED or not {"is_global_zero", "global_rank"} & set(code.co_names):
        return code is DECORATED
    try:
        function = ast.parse(textwrap.dedent(inspect.getsource(hook))).body[0]
    except (OSError, SyntaxError):
        return False
    body = function.body[bool(ast.get_docstring(function)) :] if isinstance(function, ast.FunctionDef) else []
    match body:
        case [ast.If(test, [ast.Return()], []), *_] if IS_OTHER.fullmatch(ast.unparse(test)):
            return True
        case [ast.If(test, _, [])]:
            return bool(IS_ZERO.fullmatch(ast.unparse(test)))
    return False


class LateStarts:
    """Records the calls of start hooks that did nothing because this rank was not rank 0, to replay them later."""

    def __init__(self, trainer: pl.Trainer, overrides: Overrides) -> None:
        self.trainer = trainer
        self.overrides = overrides
        self.missed: dict[tuple[int, str], tuple[Callable[[], None], pl.RunningStage | None]] = {}

    def watch(self, owner: object) -> None:
        def kept(name: str) -> Callable[..., None]:
            def hook(this: object, *args: object, **kwargs: object) -> None:
                call = partial(getattr(super(mixin, this), name), *args, **kwargs)
                if not self.trainer.is_global_zero:
                    self.missed[id(this), name] = (call, self.trainer.state.stage)
                call()

            return hook

        names = [name for name in STARTS if only_on_rank_zero(getattr(owner, name, print))]
        mixin: type = type("StartsLate", (), {name: kept(name) for name in names})
        if names:
            self.overrides.mix_in(owner, mixin)

    def catch_up(self, *, has_trained: bool) -> None:
        """Run the missed hooks, each in the Trainer stage that it had. An evaluation that is over needs no start."""
        state = self.trainer.state
        now = self.trainer.state.stage
        missed = self.missed
        self.missed = {}
        if not missed:
            return
        try:
            with ExitStack() as afterwards:
                if has_trained:
                    afterwards.enter_context(keeping(self.trainer.lightning_module, self.trainer.optimizers))
                    afterwards.enter_context(put_back())
                for (_, name), (call, state.stage) in missed.items():
                    if state.stage in (now, "train") or name in FOR_THE_CALL:
                        call()
        finally:
            state.stage = now
