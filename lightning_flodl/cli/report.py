"""Implements `report`, which writes a run's record as one self-contained page."""

from argparse import Namespace

from ..core.errors import UsageError, quoted
from ..views import page, record
from ..views.advice import advise
from ..views.history import Call, History
from ..wire import files
from ..wire.output import encoded
from .console import say


def _verdict(call: Call) -> list[str]:
    """The lines to print on a call: its error and its advice. Of a traceback, the last line has the cause."""
    first, *rest = call.error.split("\n")
    return [*([" ".join([first, *rest[-1:]])] if first else []), *filter(None, [advise(call)])]


def run(options: Namespace) -> int:
    folder = options.run_dir
    history = History()
    if not record.files_in(folder):
        inside = sorted(folder.glob("*/*.jsonl")) + sorted(folder.glob("elche/*/*.jsonl"))
        inside = [path.parent for path in inside if record.files_in(path.parent)]
        hint = f"Did you mean {inside[-1]}?" if inside else "Pass the folder that `fit` or `launch` named."
        raise UsageError(f"{folder} has no windows.jsonl, and no other part of a record. {hint}")
    try:
        for row in record.in_order(folder):
            history.add(row)
        html = page.render(folder.absolute().name, history)
        told = [call for call in history.calls if call.last or call.error]
        lines = _verdict(told[-1]) if told else []
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}. Check its permissions.") from error
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UsageError(f"The record in {folder} is damaged ({quoted(error)}). Remove any edited lines.") from error
    output = options.output or folder / "report.html"
    try:
        with files.atomic(output) as file:
            file.write(encoded(html))
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}. Pass another --output.") from error
    say(record.as_text([line] for line in (*lines, f"Wrote {output}")))
    return 0
