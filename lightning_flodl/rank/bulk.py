"""Sends large state from one rank to others.

It goes tensor by tensor into a file, which the agents carry while the ranks go on.
"""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, BinaryIO

import torch

from ..core.protocol.messages import Discard, Get, Put
from ..wire import linux
from .link import Link


class TransferFailed(OSError):
    """Says that a value which this rank has asked for did not arrive, and why."""


def put(link: Link, keys: Iterable[str], value: object, *, outlasts_job: bool = False) -> None:
    """Offer a value under these keys. Returns once the coordinator expects it under each.

    If it never comes, the ranks that ask for it learn why.
    """
    request = Put(keys=tuple(keys), outlasts_job=outlasts_job)
    try:
        with tempfile.TemporaryFile() as file:
            torch.save(value, file)
            file.flush()
            request = replace(request, file=link.descriptor_socket.send(file.fileno()))
    except (OSError, RuntimeError) as error:  # torch hides a full disk behind an error of its own.
        cause = f"its sender could not write it to {tempfile.gettempdir()} ({error.__context__ or error})"
        request = replace(request, error=cause)
    link.carry(request)


def get(link: Link, key: str, *, last: bool) -> Any:
    """Wait for the value under this key, and load it. The `last` rank to get it has the coordinator let it go."""
    try:
        with fetch(link, Get(key)) as file:
            # This came from an authenticated rank of the same run.
            return torch.load(file, "cpu", weights_only=False)
    finally:
        if last:
            link.send(Discard(key))


def fetch(link: Link, request: Get) -> BinaryIO:
    if (delivery := link.carry(request)).file is None:
        raise TransferFailed(f"{request.key} did not arrive: {delivery.text}.")
    fd = link.descriptor_socket.receive(delivery.file)
    try:  # The host's other ranks may have the same descriptor, and with it the same offset.
        return open(linux.reopen(fd), "rb")
    finally:
        os.close(fd)
