"""What the counters of a window note, and what the dial makes of it."""

import math
import operator

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

from lightning_flodl.core.training.round_steps import Scale
from lightning_flodl.engine.progress import Extent, Progress
from lightning_flodl.plugin.clock.dial import Dial
from lightning_flodl.plugin.clock.watched import Notes, Watched


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(0, 10**6), st.integers(-50, 50).filter(bool) | st.floats(0.5, 50))
def test_it_computes_as_the_plain_number_does(value, other):
    number = Watched.showing(value, Notes())
    for name in ("add", "sub", "mul", "mod", "floordiv", "truediv", "eq", "ne", "lt", "gt", "le", "ge"):
        apply = getattr(operator, name)
        assert apply(number, other) == apply(value, other)
        assert not value or apply(other, number) == apply(other, value)
    assert divmod(number, other) == divmod(value, other) and (number // 3 + 1) % 4 == (value // 3 + 1) % 4
    assert (hash(number), bool(number), str(number)) == (hash(value), bool(value), str(value))


def dial_after(hook, rate=1.0, stop=20):
    dial = Dial()
    for tick in (0, 5):  # The second epoch has none of a fit's first marks.
        dial.begin_epoch(Progress(2, 0, 0, tick=tick), Extent(200, 100, 100, dealt=True), int(tick * rate))
    dial.set_scale(Scale(0, rate))
    dial.begin_segment(stop)
    hook(dial.global_step(int(5 * rate)))
    return dial.marks_ahead()


@pytest.mark.parametrize(
    ("hook", "marks"),
    [
        (lambda step: step % 6 == 0, (6, 12, 18, 20)),
        (lambda step: (step + 1) % np.int64(8) != 0, (7, 15, 20)),
        (lambda step: not (1 + step) % 8.0, (7, 15, 20)),
        (lambda step: (step - 3) % torch.tensor(10) > 0, (13, 14, 20)),
        (lambda step: step in (2, 9), (9, 20)),
        (lambda step: 12 - step == 0, (11, 12, 20)),
        (lambda step: step < 12, (11, 12, 20)),
        (lambda step: step + 1 > 12.5, (11, 12, 20)),
        (lambda step: step // 4 == 3, (12, 20)),
        (lambda step: step // 4 >= 3, (11, 12, 20)),
        (lambda step: step // 8 != (step - 1) // 8, (8, 9, 16, 17, 20)),
        (lambda step: step + 4 == step, (9, 20)),
        (lambda step: step % 1 == 0, ()),
        (lambda step: step == 5 or step != 4 or step >= 3, ()),
        (lambda step: "abc"[step % 3], ()),
    ],
)
def test_marks(hook, marks):
    assert dial_after(hook) == marks


def test_marks_with_two_optimizers():
    assert dial_after(lambda step: (step % 6 == 0, step == 15, step % 2 == 0), rate=2.0, stop=12) == (6, 9, 12)
    assert dial_after(lambda step: step % 4 == 1, rate=2.0, stop=math.inf) == ()
