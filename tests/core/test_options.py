"""Bad options."""

import math
import re

import pytest

from lightning_flodl import Averaging, Pacing, Resilience
from lightning_flodl.core.options import Settings


@pytest.mark.parametrize(
    ("build", "text"),
    [
        (lambda: Settings.parse("nccl_async"), 'Use "cpu_async"'),
        (lambda: Settings.parse("cpu_cadance"), 'Did you mean "cpu_cadence"?'),
        (lambda: Settings.parse("cpu_sync", {"window": 4}), 'Pacing(window=4) has no effect in mode="cpu_sync"'),
        (lambda: Settings.parse("cpu_cadence", {"windw": 4}), 'Did you mean "window"?'),
        (lambda: Settings.parse("cpu_cadence", Averaging()), "pass Pacing(...) or a mapping"),
        (lambda: Pacing(window=0), "Pacing(window=0) is not valid"),
        (lambda: Pacing(window=True), "whole number"),
        (lambda: Pacing(min_window=9, max_window=3), "at least 9"),
        (lambda: Pacing(ratios=[1, 0]), "one positive number per rank"),
        (lambda: Pacing(overhead_target=5), "a number in (0, 1)"),
        (lambda: Averaging(gamma=math.nan), "Averaging(gamma=nan)"),
        (lambda: Averaging(wire_dtype="float16"), '"bfloat16"'),
        (lambda: Averaging(outer_lr=0.5), '"nesterov"'),
        (lambda: Resilience(heartbeat_timeout="30"), "heartbeat_timeout='30'"),
        (lambda: Resilience(may_differ=True), 'such as ["lr"]'),
    ],
)
def test_bad_options_name_the_fix(build, text):
    with pytest.raises((ValueError, TypeError), match=re.escape(text)):
        build()
