"""Keeps what the cohort has broadcast, so that a rank which joins later gets the same values from the same calls.

Each value is kept under a key, which names the kind of call and the hook that made it. A joining rank runs the same
hooks, and gets each key's values in the order in which they were sent.
"""

import io
import pickle
import tempfile
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from . import bulk, unpickling
from .link import Link

# A key's values move from memory to a file above this size.
IN_MEMORY_BYTES = 2**20
# Values that are larger than this together go to a joining rank by the bulk line.
INLINE_BYTES = 2**16

# For each key, the bytes of its pickles one after the other, or the reason why they were not kept.
Contents = dict[str, Tensor | str]


class NotKept(LookupError):
    """Says that the cohort has kept no value for this call of a joining rank, and why."""


class _Log:
    """Stores the pickled values that were broadcast under one key. After a `failure` it has none."""

    def __init__(self) -> None:
        self.failure = ""
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115

    def append(self, data: bytes, *, any_size: bool) -> None:
        if self.failure:
            return
        if not any_size and self._file.tell() + len(data) > IN_MEMORY_BYTES:
            self.fail("only a run that `flodl-lightning launch` starts keeps values of that size")
            return
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            self.fail(f"it could not be written to {tempfile.gettempdir()} ({error})")

    def fail(self, reason: str) -> None:
        self.failure = reason
        self.close()

    def contents(self) -> Tensor | str:
        if self.failure:
            return self.failure
        self._file.seek(0)
        return torch.frombuffer(bytearray(self._file.read()), dtype=torch.uint8)

    def close(self) -> None:
        with suppress(OSError):  # A full disk also refuses what was still buffered.
            self._file.close()


class Broadcasts:
    """Records the values that were broadcast, on one rank, for the ranks that join later.

    Every rank has such a record, since any of them may be rank 0 when another joins. Unless `any_size` is set, it keeps
    only what fits in memory.
    """

    def __init__(self) -> None:
        self.any_size = True
        self._logs: dict[str, _Log] = {}
        self._outdated: set[str] = set()

    def keep(self, key: str, value: object) -> None:
        if key in self._outdated:
            self._outdated.remove(key)
            self._logs.pop(key).close()
        if key not in self._logs:
            self._logs[key] = _Log()
        self._logs[key].append(pickle.dumps(value), any_size=self.any_size)

    def begin_anew(self) -> None:
        """From here on, new values replace their key's earlier ones. A key that gets none keeps what it has."""
        self._outdated = set(self._logs)

    def contents(self) -> Contents:
        return {key: log.contents() for key, log in self._logs.items()}

    def replace(self, contents: Contents) -> None:
        for log in self._logs.values():
            log.close()
        self._outdated = set()
        self._logs = {key: _Log() for key in contents}
        for key, kept in contents.items():
            if isinstance(kept, str):
                self._logs[key].fail(kept)
            else:
                self._logs[key].append(kept.numpy().tobytes(), any_size=self.any_size)


class Replay:
    """Gives a joining rank the values that the cohort has broadcast, one by one and in their order.

    They are those of the script's Trainer call with the number `call`.
    """

    def __init__(self, contents: Contents, call: int = 0) -> None:
        self.call = call
        self._streams: dict[str, io.BytesIO | str] = {}
        self._last_start: dict[str, int] = {}
        self.update(contents)

    def update(self, contents: Contents) -> None:
        """Take newer values in place of those with the same keys."""
        for key, kept in contents.items():
            self._streams[key] = kept if isinstance(kept, str) else io.BytesIO(kept.numpy().tobytes())

    def rewind(self, *, but: str) -> None:
        """Give each key's values once more, for hooks that run again. Keys that end in `but` stay where they are."""
        for key, stream in self._streams.items():
            if isinstance(stream, io.BytesIO) and not key.endswith(but):
                stream.seek(0)

    def recall(self, key: str, *, repeat_last: bool = False) -> Any:
        stream = self._streams.get(key, "the cohort did not make that call")
        if isinstance(stream, str):
            raise NotKept(stream)
        if stream.tell() == len(stream.getvalue()):
            if not repeat_last:
                raise NotKept("the cohort made fewer such calls there")
            stream.seek(self._last_start[key])
        self._last_start[key] = stream.tell()
        return unpickling.Unpickler(stream).load()  # From an authenticated rank of the same run.


def pack(link: Link, name: str, contents: Contents) -> bytes:
    """A few bytes that a message can carry. Large contents go to the coordinator's disk under `name` instead."""
    if sum(len(kept) for kept in contents.values()) <= INLINE_BYTES:
        return pickle.dumps(contents)
    bulk.put(link, [name], contents, outlasts_job=True)
    return pickle.dumps(name)


def unpack(link: Link, packed: bytes) -> Contents:
    found: Contents | str = pickle.loads(packed) if packed else {}
    contents: Contents = bulk.get(link, found, last=False) if isinstance(found, str) else found
    return contents
