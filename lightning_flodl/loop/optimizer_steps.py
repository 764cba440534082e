"""Hears of each optimizer's step through torch's public hooks, and does what the engine needs around it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..engine.model.model import CohortModel
from ..engine.model.optimizers import is_foreign
from .objects import Objects

Arguments = tuple[tuple[object, ...], dict[str, object]]


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


class OptimizerSteps:
    """Refuses an optimizer's step that would leave the ranks with different models, and serves all others.

    A batch `is_running` while the script has it. The step `is_due` in the last batch of an accumulation. `mass` is this
    rank's weight in the step. Other optimizers may touch the model unless a call of `train` `is_training` it.
    """

    def __init__(self, objects: Objects, resources: ExitStack) -> None:
        self.model: CohortModel | None = None
        self.is_training = False
        self.is_running = False
        self.is_due = False
        self.is_engines_turn = False
        self.mass = 1
        # These run before and after each step of the script's optimizers.
        self.before: Callable[[], None] = lambda: None
        self.after: Callable[[], None] = lambda: None
        self._objects = objects
        self._thread = threading.current_thread()
        self._nested: list[Optimizer] = []
        self._checking = resources.enter_context(ExitStack())
        self._strangers: WeakSet[Optimizer] = WeakSet()
        self._strangers_of_step: WeakSet[Optimizer] = WeakSet()
        self._order: list[int] = []
        resources.enter_context(register_optimizer_step_pre_hook(self._on_start))
        resources.enter_context(register_optimizer_step_post_hook(self._on_end))

    def end_step(self) -> None:
        """The script has finished a step's last batch."""
        self._nested.clear()
        if self._strangers_of_step:
            self._strangers |= self._strangers_of_step
            self._strangers_of_step.clear()
        if self._averages_each:
            self._average(None)

    @property
    def _averages_each(self) -> bool:
        """Under DDP the next optimizer, such as a GAN's generator, sees this one's step from all ranks."""
        return self.model is not None and self.model.settings.sync and len(self._objects.optimizers) > 1

    def _on_start(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments | None:
        if self.is_engines_turn:
            return None
        if self._nested and self.is_running:  # A step may call that of its base class, or of an optimizer inside.
            self._nested.append(optimizer)
            return None
        if (known := self._objects.known_as(optimizer)) is None:
            self._check_stranger(optimizer)
            return None
        self._check_place(known)
        self._nested.append(optimizer)
        self.before()
        assert self.model is not None
        if is_foreign(known):
            self._checking.enter_context(self.model.optimizer_check.stepping(known))
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._gradient_is_known(known)
            return None

        def closure_and_move() -> object:
            assert self.model is not None
            with self.model.optimizer_check.users_code():
                loss = closure()
            self._gradient_is_known(known)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": closure_and_move}
        return (args[0], closure_and_move, *args[2:]), kwargs

    def _gradient_is_known(self, optimizer: Optimizer) -> None:
        assert self.model is not None
        self.model.starts.before_step(optimizer)
        self.model.optimizer_check.gradient_is_known(optimizer)

    def _on_end(self, optimizer: Optimizer, *_: object) -> None:
        if not self._nested or self._nested[-1] is not optimizer:
            return
        self._nested.pop()
        if self._nested:
            return
        self._checking.close()
        self.after()
        if self._averages_each:
            known = self._objects.known_as(optimizer)
            self._average(next(at for at, each in enumerate(self._objects.optimizers) if each is known))

    def _check_place(self, optimizer: Optimizer) -> None:
        name = type(optimizer).__name__
        if not self.is_running:
            raise RuntimeError(
                f"{name}.step() was called outside a span, where it would give each rank a model of its own. Step it "
                "only inside `for batch in span`."
            )
        if not self.is_due:
            raise RuntimeError(
                f"{name}.step() was called before the last batch of an accumulation. Step it, and zero the gradients, "
                "only `if span.ends_step`."
            )

    def _check_stranger(self, optimizer: Optimizer) -> None:
        """An optimizer that lives for one batch may fit values that belong to that batch, such as a perturbation."""
        if not self.is_training or threading.current_thread() is not self._thread:
            return
        stepped = _parameters(optimizer)
        if self.is_running:
            self._strangers_of_step.add(optimizer)
            is_harmful = optimizer in self._strangers or any(isinstance(each, nn.Parameter) for each in stepped)
        else:
            is_harmful = not set(map(id, stepped)).isdisjoint(map(id, self._objects.modules.parameters()))
        if is_harmful:
            raise RuntimeError(
                f"This {type(optimizer).__name__} was not given to setup, so each rank would train its parameters "
                "alone. Pass it and its module to setup, before train()."
            )

    def _average(self, number: int | None) -> None:
        """Average the step of the optimizer with this number, or with None those that only other ranks still take.

        A rank may leave a step out, as a GradScaler does after an overflow. It then takes the others' average.
        """
        assert self.model is not None
        cohort = self.model.reducer.cohort
        while self.model.is_in_lockstep():
            ranks = cohort.exchange("the optimizers that have stepped", number)
            waiting = [each for each in ranks.values() if each is not None]
            if not waiting:
                return
            self._order += [each for each in dict.fromkeys(waiting) if each not in self._order]
            first = min(waiting, key=self._order.index)
            self.model.average_step_of(self._objects.optimizers[first], self.mass * (first == number))
            if first == number:
                return
