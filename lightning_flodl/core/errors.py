"""Defines the errors that users meet, and helpers that make text from elsewhere safe to show in them."""

import re
import reprlib

STREAM_FIX = (
    "A stream that is made of `Shards` can be taken over by any rank. To go on although samples are skipped or "
    "repeated, pass Resilience(allow_data_loss=True)."
)
MOST_QUOTED = 100
# All controls but the tab and the line feed, those that reorder text, and what stands for a byte that is no text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_BRIEF = reprlib.Repr()
_BRIEF.maxlevel = 2
_BRIEF.maxstring = MOST_QUOTED
_BRIEF.maxother = MOST_QUOTED


def harmless(text: str) -> str:
    """Escape every character that a terminal would obey, such as ESC, which becomes `\\x1b`."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def shortened(text: str, most: int = MOST_QUOTED) -> str:
    return text if len(text) <= most else f"{text[: most // 2]}...{text[3 - most // 2 :]}"


def quoted(value: object) -> str:
    """A `repr` that is short, and quick however large the value is."""
    return harmless(shortened(_BRIEF.repr(value)))


def needs_its_ranks(sign: str, needed: int, found: int) -> str:
    """Word the error for a run that has another number of ranks than it began with, and cannot do with that.

    `sign` says how the script has shown that each of DDP's ranks must take its own steps.
    """
    return (
        f"The run began with {needed} rank(s) and has {found}. No rank can take over another's steps, because {sign}. "
        f'Resume on {needed}. To train on any number, use Pacing(deal="samples"), or Pacing(deal="equal") if it does '
        "no harm that the ranks then count their steps differently."
    )


def takes_no_joiner(sign: str, joiner: str) -> str:
    return (
        f"{joiner} cannot join, since the run has no steps to give it: each rank takes those that DDP gives it, "
        f'because {sign}. Pacing(deal="samples") lets ranks join.'
    )


class RunAborted(RuntimeError):
    """Raised by a Trainer call when the run could not go on, or was asked to stop.

    Attributes:
        reason: One word for the cause. [Failures](failures.md#what-happens-when) explains each.
        checkpoint: The file to resume from, if one was written.
    """

    def __init__(self, message: str, reason: str = "", checkpoint: str | None = None) -> None:
        super().__init__(harmless(message))
        self.reason = reason
        self.checkpoint = checkpoint


class RunStopped(RunAborted, SystemExit):
    """The RunAborted of a stop that was asked for. If the script does not catch it, it exits with no traceback."""


class CannotGoOn(Exception):
    """Tells the coordinator to shut the run down. `reason` becomes RunAborted's."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class UsageError(ValueError):
    """Bad input to a command. The CLI prints it without a traceback."""
