"""Takes an optimizer's `state_dict` apart into its large part, the moments, and the rest, and puts the two together.

Moments are known by their parameters' names. So they still fit when groups of parameters have been added since.
"""

from collections.abc import Mapping

from ..checkpoint.types import StateDict

# For each of an optimizer's groups the names of its parameters, with None for one that is not the module's.
Groups = list[list[str | None]]
Moments = dict[str, object]


def _names(saved: StateDict, groups: Groups) -> dict[int, str]:
    """The parameters' names, by their numbers in the `state_dict`. It is empty unless that has torch's form."""
    numbers = [group["params"] for group in saved.get("param_groups", ())] if "state" in saved else []
    if list(map(len, numbers)) != list(map(len, groups)):
        return {}
    return {at: name for pair in zip(numbers, groups, strict=True) for at, name in zip(*pair, strict=True) if name}


def of(saved: StateDict, groups: Groups) -> Moments:
    return {name: saved["state"][at] for at, name in _names(saved, groups).items() if at in saved["state"]}


def without(saved: StateDict, groups: Groups) -> StateDict:
    if not (names := _names(saved, groups)):
        return saved
    return saved | {"state": {at: each for at, each in saved["state"].items() if at not in names}}


def put_into(saved: StateDict, groups: Groups, moments: Mapping[str, object]) -> StateDict:
    if not (names := _names(saved, groups)):
        return saved
    return saved | {"state": saved["state"] | {at: moments[name] for at, name in names.items() if name in moments}}
