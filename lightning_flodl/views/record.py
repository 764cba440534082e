"""Reads a run record, and makes its text fit to print."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator
from operator import itemgetter
from pathlib import Path

from ..core.errors import UsageError, harmless
from ..core.values import JsonObject
from ..core.version import RECORD_FORMAT, check_format

Row = JsonObject
WINDOWS = "windows.jsonl"
CALLS = "calls.jsonl"
EVENTS = "events.jsonl"
EPOCHS = "epochs.jsonl"


def _rows(path: Path) -> Iterator[Row]:
    """A line that a kill cut short is skipped."""
    with path.open(errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            check_format(row.get("version") if isinstance(row, dict) else None, RECORD_FORMAT, str(path), UsageError)
            yield row


def read_rows(path: Path) -> list[Row]:
    return list(_rows(path))


def files_in(folder: Path) -> list[Path]:
    """Those of the record's files that a page is made from, as far as they exist."""
    return [folder / name for name in (WINDOWS, CALLS, EVENTS) if (folder / name).is_file()]


def in_order(folder: Path) -> Iterator[Row]:
    """The rows of those files in the order of time. Jobs sort by name, which is the time at which their call began."""
    return heapq.merge(*map(_rows, files_in(folder)), key=itemgetter("job", "time"))


def as_text(rows: Iterable[Iterable[str]]) -> str:
    """Aligned columns, in which no cell can start a line or steer the terminal: host names come from elsewhere."""
    clean = [[re.sub("[\t\n]", " ", harmless(cell)) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in clean) for column in range(len(clean[0]))]
    return "\n".join("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip() for row in clean)
