"""Options as people write them, and bad ones."""

import itertools
import math
import re
from dataclasses import fields

import pytest
import yaml

from lightning_flodl import Averaging, Pacing, Resilience, RunAborted
from lightning_flodl.core.options import KINDS, Settings, micro_batches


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
        (lambda: Resilience(heartbeat_timeout="30s"), "heartbeat_timeout='30s'"),
        (lambda: Resilience(stall_timeout=1e300), "a number in [0.1, 1000000]"),
        (lambda: Pacing(max_window=2**64), "from 1 to 1,000,000,000"),
        (lambda: Pacing(window=2.5), "whole number"),
        (lambda: Pacing(overhead_target="0,1"), "a number in (0, 1)"),
        (lambda: Pacing(ratios=itertools.count(1)), "at most 65,536"),
        (lambda: micro_batches([]), "such as [None, 4]"),
        (lambda: Resilience(may_differ=True), 'such as ["lr"]'),
    ],
)
def test_bad_options_name_the_fix(build, text):
    with pytest.raises((ValueError, TypeError), match=re.escape(text)):
        build()


def test_what_yaml_delivers_is_the_clean_form():
    typed = """
    pacing: {overhead_target: 1e-1, max_window: 1e3, window: "20", ratios: [25e-1, 1], align_every: None}
    averaging: None
    resilience: {heartbeat_timeout: 1e2, allow_data_loss: "false", min_ranks: 2.0, may_differ: lr}
    """
    clean = Pacing(20, overhead_target=0.1, ratios=(2.5, 1.0)), Resilience(100.0, min_ranks=2, may_differ=("lr",))
    assert repr(Settings.parse("cpu_async", **yaml.safe_load(typed))) == repr(
        Settings("cpu_async", clean[0], Averaging(), clean[1])
    )
    assert micro_batches(["None", "4"]) == micro_batches("none,4") == (None, 4)
    assert micro_batches("None") == micro_batches(None) == (None,)


@pytest.mark.parametrize("group", [Pacing, Averaging, Resilience])
def test_every_option_has_a_limit_and_a_short_refusal(group):
    nested = ["x" * 1000]
    for _ in range(30):
        nested = [nested] * 9
    for option in fields(group):
        for value in (10**400, -(10**400), math.inf, math.nan, "\x1b[2J" * 10**5, nested, {"a": nested}, b"1"):
            with pytest.raises(ValueError) as refusal:
                group(**{option.name: value})
            text = str(refusal.value)
            assert option.name in text and str(KINDS[option.name]) in text
            assert len(text) < 350 and text.isprintable()


def test_another_ranks_error_carries_no_escapes():
    assert str(RunAborted("a\x1b[2J\r\x9b\u202e\n\tcaf\u00e9")) == "a\\x1b[2J\\r\\x9b\\u202e\n\tcaf\u00e9"
