"""Prints a command's answer. If its reader has gone, as in `status | head -1`, the command ends quietly."""

import os
import select
import sys
from typing import TextIO

# What a shell reports for a program that SIGPIPE has ended.
CLOSED_PIPE = 141


def has_lost_reader() -> bool:
    """Whether standard output is a pipe that nobody reads any more."""
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR)
    return bool(poller.poll(0))


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:
        # Python would try the rest of the stream's buffer again at its exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(CLOSED_PIPE)
