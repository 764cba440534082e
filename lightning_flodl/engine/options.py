"""Reads the options of a front end that name a folder or devices. `core.options` has the others."""

import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

import torch

from ..core.errors import quoted
from ..core.options import MOST_RANKS_PER_HOST
from ..core.values import is_none, items
from ..wire import files


def run_folder(given: str | os.PathLike[str] | None) -> str | None:
    if given is None or is_none(given):
        return None
    if (folder := files.local_path(given)) is None or os.path.isfile(folder):
        raise ValueError(f"run_dir={quoted(given)} is not valid: use the path of a local folder, or None.")
    return os.fspath(given)


def device_list(given: Sequence[str | torch.device] | None, option: str) -> list[torch.device] | None:
    with suppress(RuntimeError, TypeError):
        names = list(islice(items(given) if isinstance(given, str) else given or (), MOST_RANKS_PER_HOST + 1))
        found = [torch.device(name) for name in names]
        # torch wraps an index above 127 around.
        exact = all(str(each) == name for each, name in zip(found, names, strict=True) if isinstance(name, str))
        if exact and len(found) <= MOST_RANKS_PER_HOST:
            return found or None
    raise ValueError(
        f'{option}={quoted(given)} is not valid: use up to {MOST_RANKS_PER_HOST} devices, such as ["cuda:0", "cpu"].'
    )


def chosen_devices(given: int | str | Sequence[str | torch.device]) -> list[torch.device]:
    """The devices that "auto", a number or a list of names stands for."""
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0
    word = str(given).strip().lower() if isinstance(given, int | str) else ""
    if word == "auto" or word.isdecimal():
        number = max(1, cards) if word == "auto" else int(word[:9])
        if 1 <= number <= MOST_RANKS_PER_HOST:
            return [torch.device("cuda", index) if cards else torch.device("cpu") for index in range(number)]
    elif not isinstance(given, int) and (named := device_list(given, "devices")):
        return [torch.device("cuda", 0) if each == torch.device("cuda") else each for each in named]
    raise ValueError(
        f'devices={quoted(given)} is not valid: use "auto", a number from 1 to {MOST_RANKS_PER_HOST}, or names such as '
        '["cuda:0", "cpu"].'
    )
