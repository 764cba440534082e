"""Reads the YAML of a cluster file as text, lists and mappings, within limits."""

import re
from collections.abc import Hashable
from pathlib import Path

import yaml

from ..core.errors import UsageError, quoted, shortened

MOST_BYTES = 2**17
MOST_DEPTH = 16
# With every alias written out. A value counts as its characters and one more.
MOST_EXPANDED = 2**20
# YAML would take `[::1]` for a list, or refuse it.
_IPV6 = re.compile(r"(?im)((?:^|(?<=\r))[ -]*(?:(?:address|coordinator): +)?)(\[[0-9a-f]*:[0-9a-f]*:[\w:.%]*\][:0-9]*)")


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that `2` and `"2"` are the same, and a host called `no` keeps its name."""

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        # PyYAML refuses a tab at a line's end.
        self.buffer = re.sub(r"(?<![ \t])[ \t]+(?=[\r\n\0])", "", self.buffer)
        self.buffer = _IPV6.sub(r'\1"\2"', self.buffer)
        for number, line in enumerate(self.buffer.splitlines(), 1):
            if odd := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line.partition("#")[0]):
                character = f"U+{ord(odd[0]):04X}, a typographic quote or space"
                raise UsageError(f"line {number}, has the character {character}. Type a plain one.")
        self._depth = 0
        self._expanded = 0
        self._sizes: dict[yaml.Node, int] = {}
        self._aliased: set[yaml.Node] = set()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        before = self._expanded
        where = f"line {event.start_mark.line + 1},"
        self._depth = self._depth + 1
        if self._depth > MOST_DEPTH:
            raise UsageError(f"{where} is nested more than {MOST_DEPTH} deep. A cluster file needs 5 levels.")
        node = super().compose_node(parent, index)
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._expanded += 1 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)
            self._sizes[node] = self._expanded - before
        elif node in self._sizes:
            self._expanded += self._sizes[node]
            self._aliased.add(node)
        else:
            raise UsageError(f"{where} has an alias inside its own anchor. Remove it.")
        if self._expanded > MOST_EXPANDED:
            raise UsageError(f"{where} has aliases that expand to more than {MOST_EXPANDED >> 20} MiB. Use fewer.")
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> object:
        """An entry at the top that is there to hold anchors is left out."""
        document = self.construct_object(node, True)
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
            held = {value, *(each for _, each in value.value)} if isinstance(value, yaml.MappingNode) else set()
            if key.value.startswith(("x-", ".")) or held & self._aliased:
                document.pop(key.value, None)
        return document

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, object]:
        merged: dict[Hashable, object] = {}
        own: dict[Hashable, object] = {}
        for key_node, value_node in node.value:
            key = self.construct_object(key_node, True)
            value = self.construct_object(value_node, True)
            if not isinstance(key, str) or key in own:
                problem = f"the key {quoted(key)} is repeated, or is no word"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            if key != "<<":
                own[key] = value
                continue
            for each in reversed(value) if isinstance(value, list) else [value]:  # Of a list, the first wins.
                if not isinstance(each, dict):
                    problem = f"`<<` takes mappings, as in `<<: *a` or `<<: [*a, *b]`, and has {quoted(each)}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
                merged |= each
        return merged | own


def load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
        if len(raw) > MOST_BYTES:
            raise UsageError(f"with more than {MOST_BYTES >> 10} KiB, is too large for a cluster file. Check the path.")
        return yaml.load(raw.rstrip(b"\x1a"), _Loader)
    except OSError as error:
        raise UsageError(f"Cannot read the cluster file {path}: {error.strerror}. Check the path.") from error
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from None
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}, is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}," if error.problem_mark else str(path)
        tabs = " Indent with spaces, not tabs." if re.search(rb"^ *\t", raw.replace(b"\0", b""), re.MULTILINE) else ""
        problem = shortened(", ".join(filter(None, [error.context, error.problem])), 300)
        raise UsageError(f"{where} is not valid YAML: {problem}.{tabs}") from error
