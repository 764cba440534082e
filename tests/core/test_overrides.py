"""`--set` wins over the script, one option at a time."""

import pytest

from lightning_flodl.core import overrides
from lightning_flodl.core.options import Averaging, Pacing, Settings


@pytest.mark.parametrize("script", [Pacing(window=5, max_window=50), {"window": 5, "max_window": 50}])
def test_the_other_options_of_the_script_stay(script):
    words = ["pacing.window=20", "mode=cpu_async", " averaging.wire-dtype = int4", "pacing.ratios=[2.5,1]"]
    expected = Settings.parse("cpu_async", Pacing(20, max_window=50, ratios=[2.5, 1]), {"wire_dtype": "int4"})
    assert overrides.settings(words, "cpu_cadence", pacing=script) == expected
    assert overrides.settings(["pacing.window=None"], "cpu_sync", pacing=script).pacing == Pacing(max_window=50)


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("pacing.window", "KEY=VALUE"),
        ("pacing.windw=3", 'Did you mean "pacing.window"'),
        ("pacing.window=0", "whole number"),
        ("pacing.ratios=[1,", "one positive number per rank"),
        ("window=3", 'Did you mean "pacing.window"'),
        ("run_dir=here", "Use --run-dir"),
        ("micro_batch=0", "a whole number from 1"),
        ("mode=async", "does not exist"),
    ],
)
def test_a_bad_word_is_refused_with_its_fix(word, said):
    with pytest.raises(ValueError, match=said):
        overrides.check([word])


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("pacing.window=010", 10),
        ("pacing.max_window=1e4", 10_000),
        ("pacing.overhead_target=1e-1", 0.1),
        ("pacing.ratios=2.5,1", (2.5, 1)),
        ("pacing.share_evaluation=false", False),
        ("averaging.wire_dtype='int8'", "int8"),
        ("resilience.may_differ=lr, samples", ("lr", "samples")),
        ("resilience.may_differ=[]", ()),
        ("resilience.save_path=2024", "2024"),
        ("resilience.save_path=lr=1: #2.ckpt", "lr=1: #2.ckpt"),
    ],
)
def test_a_value_is_read_as_its_option_wants_it(word, value):
    group, name = word.partition("=")[0].split(".")
    assert getattr(getattr(overrides.settings([word], "cpu_cadence"), group), name) == value


def test_a_word_may_build_on_the_script():
    overrides.check(words := ["averaging.outer_lr=0.5", "pacing.window=2000"])
    settings = overrides.settings(words, "cpu_cadence", pacing={"max_window": 5000}, averaging={"outer": "slowmo"})
    assert (settings.outer.lr, settings.pacing.window) == (0.5, 2000)
    with pytest.raises(ValueError, match=r"With --set .*max_window=1000"):
        overrides.settings(words[1:], "cpu_cadence")
    with pytest.raises(ValueError, match="has no effect"):
        overrides.check(["mode=cpu_sync", "pacing.window=2"])


def test_only_what_a_word_rules_out_gives_way():
    pacing, averaging = Pacing(8, max_window=10, align_every=4), Averaging(2, "int8", "slowmo", outer_lr=0.5)
    for word, expected in {
        "mode=cpu_sync": Settings("cpu_sync", Pacing(max_window=10, align_every=4), averaging),
        "pacing.window=20": Settings("cpu_cadence", Pacing(20, align_every=4), averaging),
        "averaging.outer=mean": Settings("cpu_cadence", pacing, Averaging(2, "int8", "mean")),
    }.items():
        assert overrides.settings([word], "cpu_cadence", pacing=pacing, averaging=averaging) == expected
    with pytest.raises(ValueError, match="has no effect"):
        overrides.settings(["averaging.gamma=0"], "cpu_sync", pacing=pacing)
    assert overrides.micro_batch(["micro_batch=none,4"], 8) == (None, 4) and overrides.micro_batch([], 8) == (8,)
