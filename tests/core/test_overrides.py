"""`--set` wins over the script, one option at a time."""

import pytest

from lightning_flodl.core import overrides
from lightning_flodl.core.options import Pacing, Settings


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
        ("pacing.ratios=[1,", "a list such as"),
        ("mode=async", "does not exist"),
    ],
)
def test_a_bad_word_is_refused_with_its_fix(word, said):
    with pytest.raises(ValueError, match=said):
        overrides.check([word])
