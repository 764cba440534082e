"""Copies the project to a host of the cluster file, and leaves alone what is the host's own."""

import logging
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from ..core.errors import UsageError, shortened
from . import project
from .cluster import Cluster, RemoteHost
from .host_folder import MANIFEST as MANIFEST, Entry, HostFolder, stamp

log = logging.getLogger(__name__)

# The folder on the host that keeps those of its own files that we replaced.
REPLACED = ".flodl-replaced"
# In the manifest, marks a file that the host had before, which is never deleted.
_FOUND = "found:"


def project_files(folder: Path, secret: str) -> list[str]:
    names = [name for name in project.names_in(folder, secret) if Path(name).parts[0] not in (MANIFEST, REPLACED)]
    if not names:
        log.warning("`sync` has nothing to copy: %s has no file that its .gitignore lets through", folder)
    return names


def copy(cluster: Cluster, host: RemoteHost, folder: Path, names: Collection[str]) -> None:
    there = HostFolder(cluster, host, folder)
    earlier = there.read_manifest()
    found = _look(there, {*names, *earlier})
    ours = {name: word for name, word in earlier.items() if _is_unchanged(found.get(name), word)}

    # Deleting comes first, since a folder may take the place of a file, and a file that of a folder.
    gone = {name for name, word in ours.items() if not (word.startswith(_FOUND) or project.is_file(folder / name))}
    if gone:
        _remove(there, gone, names)
        ours = {name: word for name, word in ours.items() if name not in gone}
        found = _look(there, names)

    hosts_own = {name: entry for name, entry in found.items() if name not in ours}
    names = _without_obstacles(names, found, hosts_own, folder, host)
    replaced = {name for name in names if name in hosts_own}
    there.send(replaced, "--checksum", f"--backup-dir={REPLACED}/{time.strftime('%Y%m%d-%H%M%S')}", "-b")
    there.send(set(names) - replaced)

    links = [name for name in names if (folder / name).is_symlink() and (folder / name).exists()]
    for name in there.dangling(links):
        log.warning("%s is a link to %s, which %s lacks", name, os.readlink(folder / name), host.name)
    for name in names:
        was_found = name in replaced or ours.get(name, "").startswith(_FOUND)
        ours[name] = _FOUND * was_found + _stamp(folder / name)
    there.write_manifest(ours)


def _stamp(path: Path) -> str:
    status = path.lstat()
    return stamp(status.st_size, status.st_mtime_ns // 10**9, _target(path))


def _target(path: Path) -> str:
    return os.readlink(path) if path.is_symlink() else ""


def _parents(name: str) -> list[str]:
    """The folders that lead to a name, from the outermost on."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def _is_unchanged(entry: Entry | None, recorded: str) -> bool:
    return entry is not None and not entry.is_folder and entry.stamp == recorded.removeprefix(_FOUND)


def _look(there: HostFolder, names: Collection[str]) -> dict[str, Entry]:
    """What the host has under these names and those of their folders. What lies behind a link does not count."""
    found = there.entries({each for name in names for each in (name, *_parents(name))})
    links = {name for name, entry in found.items() if entry.target}
    return {name: entry for name, entry in found.items() if links.isdisjoint(_parents(name))}


def _remove(there: HostFolder, gone: Collection[str], names: Collection[str]) -> None:
    """Deletes files, and the folders that they leave empty where one of `names` is to go."""
    there.remove(gone)
    files = set(names)
    folders = {parent for name in gone for parent in _parents(name)}
    there.remove_if_empty([each for each in folders if not files.isdisjoint([each, *_parents(each)])])


def _without_obstacles(
    names: Collection[str], found: Mapping[str, Entry], hosts_own: Mapping[str, Entry], folder: Path, host: RemoteHost
) -> list[str]:
    """The names that can be copied. A warning names each link, folder or file of the host's that stays instead."""
    blocked = set()
    for parent in sorted({parent for name in names for parent in _parents(name)}):
        entry = found.get(parent)
        if entry is None or entry.is_folder:
            continue
        if not entry.target:
            raise _clash(parent, "folder", "file", host)
        log.warning("%s is a link on %s, so nothing is copied into it", parent, host.name)
        blocked.add(parent)
    for name in names:
        if name in hosts_own and _stays(name, hosts_own[name], folder, host):
            blocked.add(name)
    return [name for name in names if blocked.isdisjoint([name, *_parents(name)])]


def _stays(name: str, entry: Entry, folder: Path, host: RemoteHost) -> bool:
    """Whether what the host has of its own under this name is left as it is."""
    path = folder / name
    if entry.target:
        if entry.target != _target(path):
            log.warning("%s is a link on %s, to %s, and is left as it is", name, host.name, entry.target)
        return True
    if not path.is_symlink():
        if entry.is_folder:
            raise _clash(name, "file", "folder", host)
        return False
    # A link that leads out of the project stands for this machine's copy of some data, and the host has its own.
    if entry.is_folder or not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
        kind = "folder" if entry.is_folder else "file"
        log.warning("%s is a link here and a %s on %s, which is left as it is", name, kind, host.name)
        return True
    return False


def _clash(name: str, here: str, there: str, host: RemoteHost) -> UsageError:
    return UsageError(
        f"{shortened(name)} is a {here} here and a {there} on {host.name}, which `sync` does not delete. Move it away "
        "there, or name it in .gitignore."
    )
