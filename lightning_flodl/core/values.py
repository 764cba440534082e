"""Defines the kinds of value that options take. Each is also read from text, as YAML and the command line deliver it.

A kind's `read` returns the value or raises ValueError, and its `str` says what is wanted.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from typing import Any

JsonObject = dict[str, Any]  # As it is read from a file or a line, before its fields are checked.

SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
MOST_CHARACTERS = 4096


def is_none(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null", "~"))


def unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def items(text: str) -> list[str]:
    """Split a list that is written as `a,b`, `[a, b]` or `("a", "b")` into its entries."""
    text = text.strip()
    inside = (text[1:-1] if text[:1] + text[-1:] in ("[]", "()") else text).strip()
    return [unquoted(word) for word in inside.removesuffix(",").split(",")] if inside else []


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


@dataclass(frozen=True)
class Number:
    """Accepts a number in an interval. The `brackets` say which ends belong to it, as in mathematics."""

    least: float
    most: float
    brackets: str = "[]"

    def read(self, value: Any) -> float:
        _require(isinstance(value, Real | str) and not isinstance(value, bool))
        number = float(value) if isinstance(value, str) else value
        ends = [end for end, bracket in zip((self.least, self.most), self.brackets, strict=True) if bracket in "[]"]
        _require(self.least < number < self.most or number in ends)
        return float(number)

    def __str__(self) -> str:
        return f"a number in {self.brackets[0]}{self.least}, {self.most}{self.brackets[1]}"


@dataclass(frozen=True)
class Whole:
    """Accepts a whole number from `least` to `most`."""

    least: int
    most: int

    def read(self, value: object) -> int:
        _require((number := Number(self.least, self.most).read(value)).is_integer())
        return int(number)

    def __str__(self) -> str:
        return f"a whole number from {self.least} to {self.most:,}"


class Switch:
    """Accepts a boolean, or a word for one, such as "yes" or "off"."""

    def read(self, value: object) -> bool:
        _require(isinstance(value, int | str) and (word := str(value).strip().lower()) in SWITCHES)
        return SWITCHES[word]

    def __str__(self) -> str:
        return "True or False"


@dataclass(frozen=True)
class Choice:
    """Accepts one of a fixed set of words."""

    words: tuple[str, ...]

    def read(self, value: object) -> str:
        _require(isinstance(value, str))
        return self.words[self.words.index(value)]

    def __str__(self) -> str:
        return "one of " + ", ".join(f'"{word}"' for word in self.words)


class Name:
    """Accepts text that is not empty, not too long, and has no NUL character."""

    def read(self, value: object) -> str:
        _require(isinstance(value, str) and 0 < len(value) <= MOST_CHARACTERS and "\0" not in value)
        return str(value)

    def __str__(self) -> str:
        return f"text of up to {MOST_CHARACTERS:,} characters"


class FileName:
    """Accepts the path or the URL of a file, as text or as a path object."""

    def read(self, value: object) -> str:
        return Name().read(os.fspath(value) if isinstance(value, os.PathLike) else value)

    def __str__(self) -> str:
        return "the path or the fsspec URL of a file"


@dataclass(frozen=True)
class Listed:
    """Accepts a list of `fewest` to `most` entries of one kind. With `gaps`, an entry may be None."""

    entry: Number | Whole | Name
    fewest: int
    most: int
    meaning: str
    gaps: bool = False

    def read(self, value: Any) -> tuple[Any, ...]:
        _require(isinstance(value, Iterable) and not isinstance(value, Mapping | bytes))
        given = list(islice(items(value) if isinstance(value, str) else value, self.most + 1))
        _require(self.fewest <= len(given) <= self.most)
        return tuple(None if self.gaps and is_none(each) else self.entry.read(each) for each in given)

    def __str__(self) -> str:
        return f"{self.meaning} (at most {self.most:,}, each {self.entry})"


Kind = Number | Whole | Switch | Choice | FileName | Listed
