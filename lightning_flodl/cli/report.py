"""`report`: a run's record as one self-contained page."""

from argparse import Namespace

from ..core.errors import UsageError
from ..views import advice, page, record
from ..wire import files
from ..wire.output import encoded


def run(options: Namespace) -> int:
    folder = options.run_dir
    windows, events_file = folder / "windows.jsonl", folder / "events.jsonl"
    if not windows.is_file():
        inside = sorted(folder.glob("*/windows.jsonl")) + sorted(folder.glob("elche/*/windows.jsonl"))
        hint = f"Did you mean {inside[-1].parent}?" if inside else "Pass the folder that `fit` or `launch` named."
        raise UsageError(f"{folder} has no windows.jsonl. {hint}")
    rows = record.read_rows(windows)
    try:
        job = rows[-1]["job"] if rows else None
        rows = [row for row in rows if row["job"] == job]
        events = [row for row in record.read_rows(events_file) if row["job"] == job] if events_file.is_file() else []
        html = page.render(folder.absolute().name, rows, events)
    except (LookupError, TypeError) as error:
        raise UsageError(f"The record in {folder} is damaged ({error!r}). Remove any edited lines.") from error
    output = options.output or folder / "report.html"
    try:
        with files.atomic(output) as file:
            file.write(encoded(html))
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Pass another --output.") from error
    print(f"{record.as_text([(advice.advise(rows),)])}\nWrote {output}")
    return 0
