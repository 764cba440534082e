"""Writes api.md from the public names' docstrings and the command line's table: `python docs/make_api.py`."""

import argparse
import inspect
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from docstring_parser import DocstringStyle, parse, parse_from_object

import lightning_flodl
from lightning_flodl.cli.main import ARGUMENTS, COMMANDS
from lightning_flodl.core.options import KINDS, MICRO_BATCH

PAGE = Path(__file__).with_name("api.md")
FIRST = ("ElCheStrategy", "Pacing", "Averaging", "Resilience", "Shards", "Cohort", "Span")
WITH_MEMBERS = ("Cohort", "Span")
TAKES = KINDS | {"micro_batch": MICRO_BATCH}
HEAD = """# API reference

<!-- Made by docs/make_api.py. Edit the docstrings or the command table, and run that. -->

These names are in `lightning_flodl`, and for a Trainer from `pytorch_lightning` in `lightning_flodl.pytorch_lightning`.
For Fabric, `lightning_flodl.fabric.ElCheStrategy` takes the arguments of `Cohort`, with `parallel_devices` for
`devices`, and its `train` is that of `Cohort`. The [commands](#commands) follow the names.

A number, a switch, a list or None may also be given as text, as YAML and
`--set` deliver it: `"1e-1"`, `"false"`, `"2.5,1"`, `"none"`."""


def table(head: list[str], rows: Iterable[list[str]]) -> str:
    """Without the columns that are empty."""
    cells = [[" ".join(cell.split()).replace("|", r"\|") for cell in row] for row in rows]
    kept = [at for at in range(len(head)) if any(row[at] for row in cells)]
    lines = [head, ["---"] * len(head), *cells]
    return "\n".join(f"| {' | '.join(line[at] for at in kept)} |" for line in lines) if cells else ""


def literal(value: object) -> str:
    return repr(value).replace("'", '"')


def members(kind: type) -> Iterator[str]:
    """The public properties and methods that a class of ours adds."""
    own = {name: each for name, each in vars(kind).items() if not name.startswith("_")}
    rows = [[f"`{name}`", each.__doc__ or ""] for name, each in own.items() if isinstance(each, property)]
    yield table(["attribute", "meaning"], rows)
    for name, method in own.items():
        if inspect.isfunction(method) and method.__doc__:
            doc = parse(method.__doc__, DocstringStyle.GOOGLE)
            parameters = list(inspect.signature(method).parameters.values())[1:]
            bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
            yield f"### {kind.__name__}.{name}"
            yield f"`{name}{bare}`"
            yield (doc.description or "").strip()
            yield table(
                ["argument", "meaning"], ([f"`{each.arg_name}`", each.description or ""] for each in doc.params)
            )


def describe(name: str) -> Iterator[str]:
    kind = getattr(lightning_flodl, name)
    yield from overview(name, kind)
    if name in WITH_MEMBERS:
        yield from members(kind)


def overview(name: str, kind: type) -> Iterator[str]:
    own, built = parse_from_object(kind, DocstringStyle.GOOGLE), parse(kind.__init__.__doc__, DocstringStyle.GOOGLE)
    docs = [own, built] if built.params else [own]
    said = {each.arg_name: each.description or "" for doc in docs for each in doc.params}
    yield f"## {name}"
    yield from (doc.description.strip() for doc in docs if doc.description)
    if not any(each.args[0] == "param" for doc in docs for each in doc.params):  # Users get these, and build none.
        types = {key: f"`{inspect.formatannotation(each)}`" for key, each in inspect.get_annotations(kind).items()}
        rows = ([f"`{key}`", types.get(key, ""), said.get(key, "")] for key in types | said)
        yield table(["attribute", "type", "meaning"], rows)
        return
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    if named := [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]:
        yield f"From `{named[0]}` on, the arguments are passed by name."
    defaults = {each.name: f"`{literal(each.default)}`" for each in parameters if each.default is not each.empty}
    rows = ([f"`{key}`", defaults.get(key, "required"), said[key], str(TAKES.get(key, ""))] for key in said)
    assert list(said) == [each.name for each in parameters], f"The docstring of {name} and its arguments differ."
    yield table(["argument", "default", "meaning", "takes"], rows)


def spelled(name: str) -> str:
    settings = ARGUMENTS[name]
    value = settings.get("metavar") or "|".join(settings.get("choices", ())) or name.lstrip("-").upper()
    if not name.startswith("-"):
        return value
    if settings.get("action") == "store_true":
        return name
    return f"{name} [{value}]" if settings.get("nargs") == "?" else f"{name} {value}"


def sentence(text: str) -> str:
    """A help text, with its options as code."""
    return re.sub(r"(?<![\w`])(--[a-z-]*(?: 0)?|-m MODULE)", r"`\1`", text[0].upper() + text[1:]) + "."


def commands() -> Iterator[str]:
    shown = [name for name, settings in ARGUMENTS.items() if settings["help"] != argparse.SUPPRESS]
    yield "## Commands"
    yield "`flodl-lightning COMMAND`, or `python -m lightning_flodl COMMAND`. Bad input ends with exit code 2."
    for command, (_, summary, listed) in COMMANDS.items():
        names = [name for name in listed.split() if name in shown]
        words = [spelled(name) for name in names if not name.startswith("-")]
        options = ", ".join(f"`{name}`" for name in names if name.startswith("-"))
        words.insert(len(words) - ("script" in names), "[OPTIONS]")
        yield f"### {command}"
        yield f"`flodl-lightning {command} {' '.join(words)}`"
        yield f"{sentence(summary)} Options: {options}."
    yield "### Options"
    rows = ([f"`{spelled(name)}`", sentence(ARGUMENTS[name]["help"] % ARGUMENTS[name])] for name in shown)
    yield table(["option", "meaning"], rows)


def page() -> str:
    names = [*FIRST, *(name for name in lightning_flodl.__all__ if name not in FIRST)]
    return "\n\n".join(filter(None, [HEAD, *(part for name in names for part in describe(name)), *commands()])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
