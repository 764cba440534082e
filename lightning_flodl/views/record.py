"""Reads a run record, and sums it up per rank."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import UsageError
from ..core.version import RECORD_FORMAT, check_format

Row = dict[str, Any]  # One JSON object.


def read_rows(path: Path) -> list[Row]:
    """A line that a kill cut short is skipped."""
    rows = []
    with path.open(errors="replace") as file:
        for line in file:
            try:
                row = json.loads(line)
            except ValueError:
                continue
            check_format(row.get("version") if isinstance(row, dict) else None, RECORD_FORMAT, str(path), UsageError)
            rows.append(row)
    return rows


@dataclass
class RankTotals:
    """`rank` is the last that the process held."""

    rank: int
    host: str
    steps: int = 0
    compute: float = 0.0
    wait: float = 0.0
    present: bool = True

    @property
    def speed(self) -> float:
        return self.steps / self.compute if self.compute else 0.0

    @property
    def waiting(self) -> float:
        return self.wait / (self.wait + self.compute) if self.wait else 0.0


class Totals:
    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.ranks: dict[int, RankTotals] = {}
        self.windows = 0
        self.seconds = self.reduce_seconds = 0.0
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self.windows += 1
        self.seconds += row["seconds"]
        self.reduce_seconds += row["reduce_seconds"]
        for totals in self.ranks.values():
            totals.present = False
        for rank, member in enumerate(row["members"]):
            totals = self.ranks.setdefault(member, RankTotals(rank, row["hosts"][rank]))
            totals.rank, totals.present = rank, True
            totals.steps += row["steps"][rank]
            totals.compute += row["compute_seconds"][rank]
            totals.wait += row["wait_seconds"][rank]

    def table(self) -> list[tuple[str, ...]]:
        """A header, and a row for each process."""
        steps = sum(totals.steps for totals in self.ranks.values()) or 1
        rows: list[tuple[str, ...]] = [("rank", "host", "steps", "share", "steps/s", "waiting")]
        for totals in sorted(self.ranks.values(), key=lambda totals: (not totals.present, totals.rank)):
            rank = str(totals.rank) if totals.present else "gone"
            share, waiting = f"{totals.steps / steps:.0%}", f"{totals.wait:.1f} s ({totals.waiting:.0%})"
            rows.append((rank, totals.host, str(totals.steps), share, f"{totals.speed:.1f}", waiting))
        return rows


def as_text(rows: Iterable[Iterable[str]]) -> str:
    """Aligned columns. Control characters are dropped, because host names come from elsewhere."""
    clean = [["".join(filter(str.isprintable, cell)) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in clean) for column in range(len(clean[0]))]
    return "\n".join("  ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)).rstrip() for row in clean)
