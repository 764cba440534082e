"""Applies `--set KEY=VALUE`: the strategy's options from the command line, which win over the script's."""

from collections.abc import Iterable
from dataclasses import fields
from itertools import chain, combinations
from typing import cast

from .errors import quoted
from .options import MOST_COUNT, Averaging, Pacing, Resilience, Settings, micro_batches, plain_groups, suggest
from .values import unquoted

_GROUPS = {"pacing": Pacing, "averaging": Averaging, "resilience": Resilience}
KEYS = ("mode", "micro_batch", *(f"{name}.{option.name}" for name, kind in _GROUPS.items() for option in fields(kind)))
# The options that another one can rule out.
_DEPENDENT = (
    *(f"pacing.{name}" for name in ("window", "min_window", "max_window", "ratios", "max_overshoot")),
    *(f"averaging.{name}" for name in ("wire_dtype", "easgd_alpha", "outer_lr", "outer_momentum")),
)


def key_of(word: str) -> str:
    return word.partition("=")[0].strip().replace("-", "_")


def _read(word: str) -> tuple[str, str]:
    key = key_of(word)
    text = word.partition("=")[2].strip()
    if not text:
        raise ValueError(f"{quoted(word)} has no value. Write it as KEY=VALUE, such as pacing.window=20.")
    if key not in KEYS:
        fix = "Use --run-dir." if key == "run_dir" else suggest(key, KEYS)
        raise ValueError(f"{quoted(key)} is no option that can be set. {fix}")
    return key, unquoted(text)


def _build(values: dict[str, object]) -> Settings:
    groups = {
        name: {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{name}.")}
        for name in _GROUPS
    }
    return Settings.parse(cast(str, values["mode"]), **groups)


def _is_valid(values: dict[str, object]) -> bool:
    try:
        _build(values)
    except ValueError:
        return False
    return True


def settings(words: Iterable[str], mode: str, **groups: object) -> Settings:
    """Build the settings from the script's `mode` and `groups`, overridden by these KEY=VALUE `words`.

    Each group is an object, a mapping or None. An option that the words rule out goes back to its default, as the
    script's `window` does under `mode=cpu_sync`.
    """
    script = plain_groups(**groups)
    given = dict(map(_read, words))
    own = {"mode": mode, **{f"{name}.{key}": value for name in _GROUPS for key, value in script[name].items()}}
    if given and _is_valid(own):
        for dropped in chain.from_iterable(combinations(_DEPENDENT, n) for n in range(len(_DEPENDENT) + 1)):
            if _is_valid(values := {key: value for key, value in own.items() if key not in dropped} | given):
                return _build(values)
    try:
        return _build(own | given)
    except ValueError as error:
        raise ValueError(f"With --set {' '.join(given)}: {error}" if given else error.args[0]) from None


def micro_batch(words: Iterable[str], script: object) -> tuple[int | None, ...]:
    return micro_batches(dict(map(_read, words)).get("micro_batch", script))


def check(words: Iterable[str]) -> None:
    """Refuse `words` that are wrong whatever the script's options are.

    They are tried on top of options that rule nothing out.
    """
    given = dict(map(_read, words))
    _build({"mode": "cpu_async", "pacing.max_window": MOST_COUNT, "averaging.outer": "nesterov"} | given)
    micro_batches(given.get("micro_batch"))
