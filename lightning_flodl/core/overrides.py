"""`--set KEY=VALUE`: the strategy's options from the command line, which win over the script's."""

from collections.abc import Iterable, Mapping
from dataclasses import fields

import yaml

from .options import Averaging, Pacing, Resilience, Settings, suggest

_GROUPS = {"pacing": Pacing, "averaging": Averaging, "resilience": Resilience}
KEYS = ("mode", *(f"{name}.{option.name}" for name, kind in _GROUPS.items() for option in fields(kind)))


def _read(word: str) -> tuple[str, object]:
    key, equals, text = (part.strip() for part in word.partition("="))
    if not equals or not text:
        raise ValueError(f"{word!r} has no value. Write it as KEY=VALUE, such as pacing.window=20.")
    if (key := key.replace("-", "_")) not in KEYS:
        raise ValueError(f"The strategy has no option {key!r}. {suggest(key, KEYS)}")
    try:
        return key, None if text.lower() == "none" else yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ValueError(f"{word!r} has no valid value: use a number, a word, or a list such as [2.5,1].") from error


def settings(words: Iterable[str], mode: str, **groups: object) -> Settings:
    """The script's `mode` and `groups`, as objects, mappings or None, with these KEY=VALUE `words` over them."""
    for key, value in map(_read, words):
        name, _, option = key.partition(".")
        if not option:
            mode = str(value)
        elif isinstance(given := groups.get(name) or {}, Mapping | _GROUPS[name]):
            groups[name] = {**(given if isinstance(given, Mapping) else vars(given)), option: value}
    return Settings.parse(mode, **groups)


def check(words: Iterable[str]) -> None:
    """Refuse what is wrong whatever the script's mode is. `cpu_async` takes every option."""
    settings(words, "cpu_async")
