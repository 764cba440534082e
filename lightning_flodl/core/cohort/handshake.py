"""Compares what two ranks are about to train.

A signature maps a readable key to a readable value. A difference under a key that starts with `SOFT` is a warning.
"""

import math
from collections.abc import Mapping
from contextlib import suppress

SOFT = "~"
# The value of what a rank has exempted.
ANY = "*"
# A key that starts with this goes on with a name that can be exempted.
HYPERPARAMETER = "hyperparameter "
# What follows a text that names a file or a folder on the rank's own host. Two such texts may differ.
EXISTS = " (a path that exists there)"
SPLIT = "the split"
BATCH_SIZE = "batch size"
SOURCES = "the sources"
_SHOWN = 5
_ROUNDING = 1e-6


def exemption(*names: str) -> str:
    return f"If the difference is meant, pass Resilience(may_differ={list(names)})."


SPLIT_FIX = (
    "With another Subset, samples are repeated or left out, and validation data are trained on. Call "
    f"seed_everything first, or give random_split a seeded generator. {exemption('samples')}"
)


def alike(key: str, ours: str | None, theirs: str | None) -> bool:
    if ours == theirs or ANY in (ours, theirs):
        return True
    return key.startswith(HYPERPARAMETER) and _hyperparameters_alike(ours or "None", theirs or "None")


def _hyperparameters_alike(ours: str, theirs: str) -> bool:
    if ours.endswith(EXISTS) and theirs.endswith(EXISTS):
        return True
    if ours.removesuffix(EXISTS) == theirs.removesuffix(EXISTS):
        return True
    if all(value.lstrip("-").isdigit() for value in (ours, theirs)):
        return False
    with suppress(ValueError):
        return math.isclose(float(ours), float(theirs), rel_tol=_ROUNDING)
    return False


def _keys(ours: Mapping[str, str], theirs: Mapping[str, str], *, soft: bool) -> list[str]:
    keys = [key for key in {**ours, **theirs} if key.startswith(SOFT) == soft]
    return [key for key in keys if not alike(key, ours.get(key), theirs.get(key))]


def differences(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str, *, soft: bool) -> str:
    """The hard or the soft differences as text, or "" if there are none."""
    keys = _keys(ours, theirs, soft=soft)
    lines = [
        f"  {key.removeprefix(SOFT)}: {ours.get(key, 'missing')} for {us}, {theirs.get(key, 'missing')} for {them}"
        for key in keys[:_SHOWN]
    ]
    if len(keys) > _SHOWN:
        lines.append(f"  and {len(keys) - _SHOWN} more")
    return "\n".join([f"{them} differs from {us}:", *lines]) if lines else ""


def mismatch(ours: Mapping[str, str], theirs: Mapping[str, str], us: str, them: str) -> str:
    keys = _keys(ours, theirs, soft=False)
    if any("batch_size" in key.lower() or key.startswith(BATCH_SIZE) for key in keys):
        fix = "Every rank needs the same batch size. For a device that cannot hold it, set micro_batch (--micro-batch)."
    elif all(key.startswith(HYPERPARAMETER) for key in keys):
        names = sorted({key.removeprefix(HYPERPARAMETER).partition(" (")[0].partition(".")[0] for key in keys})
        fix = f"Ranks train one model, so give them the same value. {exemption(*names)}"
    elif all(key.startswith(SPLIT) for key in keys):
        fix = SPLIT_FIX
    elif keys == [SOURCES]:
        fix = f"Sort the sources of `Shards`, which `os.listdir` and `glob` give in any order. {exemption('samples')}"
    else:
        fix = "Every rank needs the same model, dataset, batch size and options. Make them alike."
    return f"{differences(ours, theirs, us, them, soft=False)}\n{fix}" if keys else ""
