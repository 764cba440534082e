"""Mixins and patches last for one call, and leave no trace."""

import copy
import pickle
from types import SimpleNamespace

import pytest

from lightning_flodl.engine.overrides import Overrides


class Loop:
    def __init__(self):
        self.count = 1

    def advance(self):
        return ["stock"]

    @property
    def done(self):
        return False


class Driven:
    driver: object

    def advance(self):
        return [self.driver(), *super().advance()]

    @property
    def done(self):
        return True


class Counted:
    def advance(self):
        return ["counted", *super().advance()]


def test_a_mixin_comes_first_on_one_object_until_the_call_ends():
    loop, other = Loop(), Loop()
    with pytest.raises(ZeroDivisionError), Overrides() as overrides:
        overrides.mix_in(loop, Driven, driver=lambda: "ours")
        assert (loop.advance(), loop.done, other.advance()) == (["ours", "stock"], True, ["stock"])
        assert isinstance(loop, Loop) and repr(type(loop)) == repr(Loop) and vars(loop) == {"count": 1}
        raise ZeroDivisionError
    assert type(loop) is Loop and vars(loop) == {"count": 1}


def test_mixins_stack_over_a_users_subclass():
    class Own(Loop):
        def advance(self):
            return ["user", *super().advance()]

    loop = Own()
    with Overrides() as outer:
        outer.mix_in(loop, Driven, driver=lambda: "ours")
        with Overrides() as inner:
            inner.mix_in(loop, Counted)
            assert loop.advance() == ["counted", "ours", "user", "stock"]
        assert loop.advance() == ["ours", "user", "stock"]


@pytest.mark.parametrize("mixins", [[Driven], [Driven, Counted]])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda loop: pickle.loads(pickle.dumps(loop))])
def test_a_copy_is_of_the_stock_class(duplicate, mixins):
    loop = Loop()
    loop.count = 5
    with Overrides() as overrides:
        for mixin in mixins:
            overrides.mix_in(loop, mixin, driver=lambda: "cannot be pickled")
        twin = duplicate(loop)
    assert type(twin) is Loop and vars(twin) == {"count": 5}


def test_patches_are_undone_in_reverse():
    module = SimpleNamespace(name="stock")
    with Overrides() as overrides:
        overrides.patch(module, "name", "first")
        overrides.patch(module, "name", "second")
        assert module.name == "second"
    assert module.name == "stock"


def test_what_a_mixin_inherits_overrides_too():
    class Stock:
        def name(self):
            return "stock"

    class Shared:
        def name(self):
            return f"shared, {super().name()}"

    class Mixin(Shared):
        pass

    owner = Stock()
    with Overrides() as overrides:
        overrides.mix_in(owner, Mixin)
        assert owner.name() == "shared, stock"
    assert owner.name() == "stock"
