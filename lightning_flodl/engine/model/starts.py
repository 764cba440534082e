"""Moves a rank's model from the ranks' average to the start, the point ahead of it at which the next window begins.

A start beyond the average may break what the script keeps true of its weights: a mask, a norm, a simplex. So a window's
first gradient is computed at the average, and the move is made just before that optimizer's step. Whatever the script
does after a step to restore its constraint then follows the move too. A script that keeps its constraint by editing a
gradient gets no move for that tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ...core.averaging.layout import TRAINED
from ...core.averaging.outer import Lead
from ...core.options import OuterFactory, Settings
from ...core.protocol.messages import Commit
from ...rank import torch_internals
from ...rank.gradient_watch import GradientWatch
from ...rank.matrices import hidden_matrices
from ...rank.outer_optimizer import OuterOptimizer, State
from ...rank.reducer import Reducer
from .optimizers import is_foreign
from .trained import Trained


def _is_plain(optimizer: Optimizer) -> bool:
    """Whether the optimizer is known to add its step to whatever the weights are once their gradient is there."""
    return not is_foreign(optimizer) and not isinstance(optimizer, LBFGS)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _stepped(optimizer: Optimizer) -> list[Tensor]:
    groups = (group for group in optimizer.param_groups if group.get("lr") != 0)
    return [each for group in groups for each in group["params"] if each.requires_grad]


class Starts:
    """Decides when and how this rank's weights move from each average to the next window's start, during one fit.

    If the start `is_direct`, it is loaded in place of the average, and not added before an optimizer's step. `outer` is
    the user's outer optimizer, if there is one, which is stepped here after each average.
    """

    def __init__(self, trained: Trained, reducer: Reducer, settings: Settings, outer: OuterFactory | None) -> None:
        self.outer = None if outer is None else OuterOptimizer(outer, reducer.device)
        self.is_direct = False
        self._trained = trained
        self._reducer = reducer
        self._settings = settings
        self._moving: set[int] = set()
        self._watches: dict[int, GradientWatch] = {}
        self._share = 1.0
        self._have_stepped: set[int] = set()

    def outer_state(self) -> State | None:
        return None if self.outer is None else self.outer.state()

    def load_outer_state(self, state: State | None) -> None:
        if self.outer is not None:
            self.outer.load(state)

    def choose_rule(self, *, is_projection_late: bool) -> bool:
        """Decide whether this segment extrapolates, and whether its starts are direct. Returns the former.

        An adaptive optimizer is known by its options. `is_projection_late` says that a projection of the weights by the
        script can only come after the average. That is so in lockstep, where the average comes before the batch's last
        hooks, unless the projection may be part of the optimizer's step.
        """
        optimizers = self._trained.optimizers()
        reducer = self._reducer
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        adaptive = all("eps" in group or "betas" in group for group in groups)
        reducer.extrapolates = self._settings.extrapolates(adaptive=adaptive)
        are_bare = not any(is_foreign(each) or torch_internals.has_step_hooks(each) for each in optimizers)
        # Under an adaptive optimizer no edit of the gradients can keep a constraint, other than a mask.
        self.is_direct = is_projection_late and are_bare and adaptive
        if reducer.extrapolates and not self._settings.sync:
            reducer.matrices = hidden_matrices(self._trained.module, optimizers)
        return reducer.extrapolates

    @contextmanager
    def during_segment(self) -> Iterator[None]:
        reducer = self._reducer
        if self.outer is not None and reducer.layout.trained_regions:
            self.outer.bind(reducer.layout)
            self.outer.follow(reducer.trained_averages())
            reducer.outer_values = self.outer.values
        try:
            yield
        finally:
            self.call_off()

    def accept(self, commit: Commit, ranks: int) -> None:
        """Take a round's result, and step any outer optimizer. A rank on its own takes no outer step."""
        reducer = self._reducer
        reducer.accept(commit)
        if self.outer is not None and reducer.outer_values is not None and commit.round:
            (self.outer.step if ranks > 1 else self.outer.follow)(reducer.trained_averages())

    def merge(self, lead: Lead | None) -> None:
        """Merge a late average into a model that has stepped on since its snapshot, and prepare the move to the start.

        The merge can break a constraint too, so it also waits for the next optimizer step, if `before_step` can be
        expected to hear of that. It does not hear of a step that the script takes behind its driver's back.
        """
        alpha = self._settings.averaging.easgd_alpha
        will_step = all(_is_plain(each) and id(each) in self._have_stepped for each in self._trained.optimizers())
        is_put_off = lead is not None and alpha is None and will_step
        self._have_stepped = set()
        self._reducer.merge(alpha, lead, puts_off=is_put_off)
        self.prepare(1.0 if alpha is None else alpha)

    def go_ahead(self) -> bool:
        """Set out from the average towards the start, after hooks have had the model.

        If they have changed its trained weights or frozen a part of them, this does nothing and returns False.
        """
        reducer = self._reducer
        if not reducer.extrapolates or reducer.cohort.size == 1:
            return True
        before = self._moving
        self._moving = {id(each) for optimizer in self._trained.optimizers() for each in _stepped(optimizer)}
        if before - self._moving or TRAINED in reducer.changed_kinds():
            self.call_off()
            return False
        if self.is_direct and reducer.start is not None:
            reducer.load_trained()
        self.prepare()
        return True

    def prepare(self, share: float = 1.0) -> None:
        """Have each parameter's next step begin with this share of the move."""
        self.call_off()
        if self._reducer.start is not None and not self.is_direct:
            self._share = share
            # L-BFGS gets no move: its line search compares later losses with the one at the first gradient.
            optimizers = (each for each in self._trained.optimizers() if not isinstance(each, LBFGS))
            self._watches = {id(each): GradientWatch(_parameters(each)) for each in optimizers}

    def call_off(self) -> None:
        for watch in self._watches.values():
            watch.close()
        self._watches = {}

    def before_step(self, optimizer: Optimizer) -> None:
        """Finish a merge that was put off, and make the move that is due, for this optimizer's parameters.

        It is called just before the step, when the gradient is final and the script's hooks have run. A parameter
        that has no gradient, or one that has overflowed, waits for a later step.
        """
        self._have_stepped.add(id(optimizer))
        if self._reducer.owes_merge:
            self._reducer.finish_merge(_parameters(optimizer))
        if (watch := self._watches.get(id(optimizer))) is not None:
            if unedited := watch.settle(_stepped(optimizer)):
                self._reducer.move(unedited, self._share)
            if watch.is_done:
                del self._watches[id(optimizer)]
