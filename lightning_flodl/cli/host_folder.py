"""Reads and changes the project's folder on a host of the cluster file, over ssh, for `sync`."""

import hashlib
import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from . import ssh
from .cluster import Cluster, RemoteHost
from .project import SILENT_SECONDS, run_tool

# The file in the host's folder that lists the stamp of each file that we have left there.
MANIFEST = ".flodl-synced"
_RSYNC = ("rsync", "-lptz", "--no-implied-dirs", "--from0", "--files-from=-", f"--timeout={SILENT_SECONDS}")
_DESCRIBE = r"""find "$@" -maxdepth 0 -printf '%p\0%y\0%s\0%Ts\0%l\0' 2>/dev/null || :"""
_DANGLING = r"""for each; do [ -e "$each" ] || printf '%s\000' "$each"; done"""


def stamp(size: int, seconds: int, target: str) -> str:
    """A word that changes when a file does. A link is known by its `target` too."""
    digest = f":{hashlib.sha256(os.fsencode(target)).hexdigest()[:16]}" if target else ""
    return f"{size}:{seconds}{digest}"


@dataclass(frozen=True)
class Entry:
    """Describes a file, folder or link on the host. `target` is empty unless it is a link."""

    is_folder: bool
    stamp: str
    target: str


def _joined(texts: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(text) + b"\0" for text in texts)


def _as_paths(names: Iterable[str]) -> bytes:
    """Without `./`, rsync would take `#a` and `;a` for comments, and other tools `-a` for an option."""
    return _joined(f"./{name}" for name in names)


class HostFolder:
    """Lists, deletes and copies files in one host's copy of the project, with shell commands and rsync."""

    def __init__(self, cluster: Cluster, host: RemoteHost, local: Path) -> None:
        self._cluster = cluster
        self._host = host
        self._local = local
        self._what = f"Copying the project to {host.name}"
        there = ssh.quoted_path(host.directory or str(local))
        self._enter = f"mkdir -p {there} && cd {there}"

    def read_manifest(self) -> dict[str, str]:
        """The stamp of each file that an earlier `sync` has left on the host, by its name."""
        entries = (entry.partition(" ") for entry in self._ask(f"cat {MANIFEST} 2>/dev/null || :"))
        return {name: word for word, _, name in entries if not os.path.isabs(name) and ".." not in Path(name).parts}

    def write_manifest(self, stamps: Mapping[str, str]) -> None:
        self._ask(f"cat > {MANIFEST}", _joined(f"{word} {name}" for name, word in stamps.items()))

    def entries(self, names: Collection[str]) -> dict[str, Entry]:
        """What the host has under each of these names, for those that exist there."""
        fields = self._for_each(names, _DESCRIBE)
        found = {}
        for start in range(0, len(fields), 5):
            path, kind, size, seconds, target = fields[start : start + 5]
            found[path.removeprefix("./")] = Entry(kind == "d", stamp(int(size), int(seconds), target), target)
        return found

    def dangling(self, links: Collection[str]) -> list[str]:
        return [path.removeprefix("./") for path in self._for_each(links, _DANGLING)]

    def remove(self, files: Collection[str]) -> None:
        self._for_each(files, 'rm -f "$@"')

    def remove_if_empty(self, folders: Collection[str]) -> None:
        self._for_each(sorted(folders, reverse=True), 'rmdir "$@" 2>/dev/null || :')

    def send(self, names: Collection[str], *options: str) -> None:
        if not names:
            return
        # rsync cannot read every address that ssh can, so its own word for the host is dropped.
        client = shlex.join([*ssh.client(self._cluster), "--", self._host.address])
        shell = ["sh", "-c", f'shift; exec {client} "$@"', "sh"]
        quoted = " ".join("'" + word.replace("'", "''") + "'" for word in shell)  # rsync's own quoting.
        far = shlex.join(["sh", "-c", f'{self._enter} && exec rsync "$@"', "rsync"])
        words = [*_RSYNC, *options, "-e", quoted, f"--rsync-path={far}", f"{self._local}/", "host:."]
        run_tool(words, self._what, _as_paths(names), seconds=None)

    def _for_each(self, names: Collection[str], script: str) -> list[str]:
        return self._ask(f"xargs -0 sh -c {shlex.quote(script)} sh", _as_paths(names)) if names else []

    def _ask(self, script: str, given: bytes = b"") -> list[str]:
        """The fields that the script prints. A login script may print too, so they start after a zero byte."""
        command = ssh.running(self._cluster, self._host, f"{self._enter} && printf '\\000' && {{ {script}; }}")
        return [os.fsdecode(field) for field in run_tool(command, self._what, given).split(b"\0")[1:-1]]
