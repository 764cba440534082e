"""Copies the project to a listed host, with rsync over the same ssh."""

import logging
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError
from . import ssh
from .cluster import Cluster, RemoteHost

log = logging.getLogger(__name__)

# In the host's directory: the size and time of each file that we have left there, and its own files that we replaced.
MANIFEST, REPLACED = ".flodl-synced", ".flodl-replaced"
# Marks a file that the host had before, which is never deleted.
_FOUND = "found:"
MOST_FILES, SILENT_SECONDS = 100_000, 60
_RSYNC = ("rsync", "-lptz", "--no-implied-dirs", "--from0", "--files-from=-", f"--timeout={SILENT_SECONDS}")
_LINKS = r"""for each; do [ ! -L "$each" ] || printf 'link %s\000' "$each"; done"""
_DANGLING = r"""for each; do [ -e "$each" ] || printf 'link %s\000' "$each"; done"""
# Files up to this size are searched for the secret.
_SMALL_BYTES = 2**20
# A folder with two of these is a run's.
_OF_A_RUN = (".lock", "states.json", "secret", "windows.jsonl")


def _run(words: Sequence[str], what: str, given: bytes = b"", seconds: float | None = None) -> bytes:
    try:
        done = subprocess.run(words, input=given, capture_output=True, timeout=seconds)
    except FileNotFoundError as error:
        raise UsageError(f"`sync` needs the `{words[0]}` command, which is not on PATH. Install it.") from error
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"{what} took more than {seconds} s.") from error
    if done.returncode:
        raise UsageError(f"{what} failed:\n{done.stderr.decode(errors='replace').strip()[-1000:]}")
    return done.stdout


def _is_file(path: Path) -> bool:
    return path.is_symlink() or path.is_file()


def _not_ignored(folder: Path) -> list[Path]:
    """As git sees them, also in a folder that is no repository, and in the repositories within it."""
    git, what = ["git", "-C", str(folder)], f"Listing the files of {folder} with git"
    with tempfile.TemporaryDirectory() as empty:
        if not any((each / ".git").exists() for each in (folder, *folder.parents)):
            _run(["git", "init", "-q", "--bare", empty], what)
            git += [f"--git-dir={empty}", "--work-tree=."]
        listed = _run([*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], what, b"", SILENT_SECONDS)
    paths = [folder / os.fsdecode(name) for name in dict.fromkeys(listed.split(b"\0")) if name]
    inner = [path for path in paths if path != folder and not path.is_symlink() and (path / ".git").exists()]
    files = [path for path in paths if _is_file(path)]
    return files + [file for path in inner for file in _not_ignored(path)]


def _holds(path: Path, secret: str) -> bool:
    with suppress(OSError):
        if not path.is_symlink() and path.stat().st_size <= _SMALL_BYTES:
            content = path.read_bytes()
            return any(secret.encode(code) in content for code in ("utf-8", "utf-16-le", "utf-16-be"))
    return False


def project_files(folder: Path, secret: str) -> list[str]:
    """Without any file that has the secret in it, and without the folders of runs, whose secrets may be in use."""
    paths = _not_ignored(folder)
    if len(paths) > MOST_FILES:
        raise UsageError(
            f"`sync` copies at most {MOST_FILES:,} files, and {folder} has {len(paths):,}. Name environments and "
            "data in .gitignore."
        )
    parents = {path.parent for path in paths} - {folder}
    runs = {each for each in parents if sum((each / name).exists() for name in _OF_A_RUN) >= 2}
    kept = (path for path in paths if runs.isdisjoint(path.parents) and not _holds(path, secret))
    return sorted(name for path in kept if (name := str(path.relative_to(folder))) != MANIFEST)


def _joined(names: Collection[str]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


def _stamp(path: Path) -> str:
    status = path.lstat()
    return f"{status.st_size}:{int(status.st_mtime)}"


def _table(data: bytes) -> dict[str, str]:
    """Each entry is a stamp, a space and a name. A login script may print, so they start after a zero byte."""
    entries = (os.fsdecode(entry).partition(" ") for entry in data.split(b"\0")[1:-1])
    return {name: stamp for stamp, _, name in entries if not os.path.isabs(name) and ".." not in Path(name).parts}


def copy(cluster: Cluster, host: RemoteHost, folder: Path, names: Collection[str]) -> None:
    what, there = f"Copying the project to {host.name}", ssh.quoted_path(host.directory or str(folder))
    enter = f"mkdir -p {there} && cd {there}"

    def on_host(script: str, given: bytes = b"") -> bytes:
        return _run(ssh.running(cluster, host, f"{enter} && {script}"), what, given, SILENT_SECONDS)

    def table(script: str, given: bytes = b"") -> dict[str, str]:
        return _table(on_host(f"printf '\\000'; {script}", given))

    def send(files: Collection[str], *options: str) -> None:
        # rsync cannot read every address that ssh can, so its own word for the host is dropped.
        shell = ["sh", "-c", f'shift; exec {shlex.join([*ssh.client(cluster), "--", host.address])} "$@"', "sh"]
        quoted = " ".join("'" + word.replace("'", "''") + "'" for word in shell)  # rsync's own quoting.
        far = shlex.join(["sh", "-c", f'{enter} && exec rsync "$@"', "rsync"])
        if files:
            _run([*_RSYNC, *options, "-e", quoted, f"--rsync-path={far}", f"{folder}/", "host:."], what, _joined(files))

    earlier = table(f"cat {MANIFEST} 2>/dev/null || :")
    parents = {name: set(map(str, Path(name).parents[:-1])) for name in (*names, *earlier)}
    links = table(f"xargs -0r sh -c {shlex.quote(_LINKS)} sh", _joined(set().union(*parents.values())))
    for link in links:
        log.warning("%s is a link on %s, so nothing is copied into it", link, host.name)
    names = [name for name in names if parents[name].isdisjoint(links)]
    earlier = {name: stamp for name, stamp in earlier.items() if parents[name].isdisjoint(links)}
    look = "xargs -0r stat --printf '%s:%Y %n\\000' -- 2>/dev/null || :"
    found = table(look, _joined({*names, *earlier}))
    theirs = {name for name, stamp in found.items() if earlier.get(name, "").removeprefix(_FOUND) != stamp}
    ours = {name: stamp for name, stamp in earlier.items() if name in found and name not in theirs}
    gone = {name for name, stamp in ours.items() if not (stamp.startswith(_FOUND) or _is_file(folder / name))}
    if gone:  # First, since a folder may take a file's place.
        on_host("xargs -0 rm -f --", _joined(gone))
    send(theirs.intersection(names), "--checksum", f"--backup-dir={REPLACED}/{time.strftime('%Y%m%d-%H%M%S')}", "-b")
    send(set(names) - theirs)
    if own_links := [name for name in names if (folder / name).is_symlink() and (folder / name).exists()]:
        for name in table(f"xargs -0r sh -c {shlex.quote(_DANGLING)} sh", _joined(own_links)):
            log.warning("%s is a link to %s, which %s lacks", name, os.readlink(folder / name), host.name)
    for name in names:
        was_found = name in theirs or ours.get(name, "").startswith(_FOUND)
        ours[name] = _FOUND * was_found + _stamp(folder / name)
    on_host(f"cat > {MANIFEST}", _joined([f"{stamp} {name}" for name, stamp in ours.items() if name not in gone]))
