"""Lists the files of a project that `sync` may copy: those that git does not ignore, and that hold no secret."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError

MOST_FILES = 100_000
SILENT_SECONDS = 60
# Files up to this size are searched for the secret.
_SMALL_BYTES = 2**20
# A folder with two of these is a run's.
_OF_A_RUN = (".lock", "states.json", "secret", "windows.jsonl")


def run_tool(
    words: Sequence[str], what: str, given: bytes = b"", seconds: float | None = SILENT_SECONDS, *, most_code: int = 0
) -> bytes:
    """Runs git, ssh or rsync, and returns its output. An exit code above `most_code` is a failure of `what`."""
    try:
        done = subprocess.run(words, input=given, capture_output=True, timeout=seconds)
    except FileNotFoundError as error:
        raise UsageError(f"`sync` needs the `{words[0]}` command, which is not on PATH. Install it.") from error
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"{what} took more than {seconds} s.") from error
    if not 0 <= done.returncode <= most_code:
        raise UsageError(f"{what} failed:\n{done.stderr.decode(errors='replace').strip()[-1000:]}")
    return done.stdout


def is_file(path: Path) -> bool:
    """A link counts as a file, whatever it leads to."""
    return path.is_symlink() or path.is_file()


def names_in(folder: Path, secret: str) -> list[str]:
    """The files to copy, relative to `folder`.

    Files that hold the secret are left out, and so are the folders of runs, whose secrets may be in use.
    """
    paths = _not_ignored(folder)
    if len(paths) > MOST_FILES:
        raise UsageError(
            f"`sync` copies at most {MOST_FILES:,} files, and {folder} has {len(paths):,}. Name environments and "
            "data in .gitignore."
        )
    parents = {path.parent for path in paths} - {folder}
    runs = {each for each in parents if sum((each / name).exists() for name in _OF_A_RUN) >= 2}
    kept = (path for path in paths if runs.isdisjoint(path.parents) and not _holds(path, secret))
    return sorted(str(path.relative_to(folder)) for path in kept)


def _git(folder: Path, *words: str, most_code: int = 0) -> bytes:
    what = f"Listing the files of {folder} with git"
    return run_tool(["git", "-C", str(folder), *words], what, most_code=most_code)


def _listed(folder: Path, *options: str) -> set[str]:
    output = _git(folder, *options, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return {os.fsdecode(name) for name in output.split(b"\0") if name}


def _listed_as_if_alone(folder: Path) -> set[str]:
    """List the files as if the folder were a new repository, so that only its own .gitignore files count."""
    with tempfile.TemporaryDirectory() as empty:
        _git(folder, "init", "-q", "--bare", empty)
        return _listed(folder, f"--git-dir={empty}", "--work-tree=.")


def _listed_by_git(folder: Path) -> set[str]:
    if (folder / ".git").exists():
        return _listed(folder)
    if not any((parent / ".git").exists() for parent in folder.parents):
        return _listed_as_if_alone(folder)
    names = _listed(folder)
    # An outer repository, such as one for a home folder's settings, may ignore the project as none of its business.
    is_ignored = _git(folder.parent, "check-ignore", "--no-index", f"./{folder.name}", most_code=1)
    if is_ignored or all(Path(name).name == ".gitignore" for name in names):
        return names | _listed_as_if_alone(folder)
    return names


def _not_ignored(folder: Path) -> list[Path]:
    """The files that git does not ignore, with those of the repositories within the folder."""
    paths = [folder / name for name in _listed_by_git(folder)]
    # git still lists the files of a folder that has since become a link.
    linked = {parent for parent in {path.parent for path in paths} if _is_behind_link(parent, folder)}
    paths = [path for path in paths if path != folder and path.parent not in linked]
    inner = [path for path in paths if not path.is_symlink() and (path / ".git").exists()]
    return [path for path in paths if is_file(path)] + [file for path in inner for file in _not_ignored(path)]


def _is_behind_link(path: Path, folder: Path) -> bool:
    return any(each.is_symlink() for each in (path, *path.parents) if folder in each.parents)


def _holds(path: Path, secret: str) -> bool:
    with suppress(OSError):
        if not path.is_symlink() and path.stat().st_size <= _SMALL_BYTES:
            content = path.read_bytes()
            return any(secret.encode(code) in content for code in ("utf-8", "utf-16-le", "utf-16-be"))
    return False
