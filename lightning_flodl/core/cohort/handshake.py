"""Compares what two ranks are about to train.

A signature maps a readable key to a readable value. A difference under a key that starts with `SOFT` is a warning.
"""

from collections.abc import Mapping

SOFT = "~"
_SHOWN = 5


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str, *, soft: bool) -> str:
    """The hard or the soft differences as text, or "" if there are none."""
    keys = [key for key in {**ours, **theirs} if key.startswith(SOFT) == soft and ours.get(key) != theirs.get(key)]
    lines = [
        f"  {key.removeprefix(SOFT)}: {ours.get(key, 'missing')} for {us}, {theirs.get(key, 'missing')} for {them}"
        for key in keys[:_SHOWN]
    ]
    if len(keys) > _SHOWN:
        lines.append(f"  and {len(keys) - _SHOWN} more")
    return "\n".join([f"{them} differs from {us}:", *lines]) if lines else ""


def mismatch(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str) -> str:
    text = differences(ours, theirs, us, them, soft=False)
    return text and f"{text}\nEvery rank needs the same model, dataset, batch size and options. Make them alike."
