"""Makes, finds and stores the run's secret, with which its processes authenticate each other."""

import os
import secrets
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from ..core.errors import UsageError

VARIABLE = "FLODL_SECRET"
MIN_LENGTH = 16
MAX_LENGTH = 2**13


def make() -> str:
    return secrets.token_hex(32)


def _checked(secret: str, source: str) -> str:
    secret = secret.strip()
    if not MIN_LENGTH <= len(secret) <= MAX_LENGTH:
        wrong = f"{len(secret)} characters, and needs at least {MIN_LENGTH}"
        wrong = wrong if len(secret) < MIN_LENGTH else f"more than {MAX_LENGTH:,} characters"
        raise UsageError(f"The secret in {source} has {wrong}. Make one with `openssl rand -hex 32`.")
    if odd := next((each for each in secret if not each.isprintable() and each not in "\n\t"), None):
        raise UsageError(
            f"The secret in {source} has the invisible character U+{ord(odd):04X}. Copy it again, as UTF-8 text."
        )
    return secret


def read(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _checked(file.read(2 * MAX_LENGTH), str(path))
    except UnicodeError:
        raise UsageError(
            f"The secret file {path} is not UTF-8 text; Notepad and PowerShell may write UTF-16. Save it as UTF-8."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot read the secret file {path}: {error.strerror}. Copy it from the run folder."
        ) from error


def from_environment() -> str | None:
    return _checked(os.environ[VARIABLE], VARIABLE) if VARIABLE in os.environ else None


def find(path: Path | None) -> str:
    if (secret := read(path) if path else from_environment()) is None:
        raise UsageError(f"This needs the run's secret. Pass --secret-file, or set {VARIABLE}.")
    return secret


def keep(path: Path, secret: str) -> str:
    """Store a secret where only its owner can read it, unless the file exists. Returns the file's secret."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        draft.write(secret + "\n")
        draft.flush()
        os.link(draft.name, path)
    return read(path)


def of_user() -> str:
    """A secret for ranks on one host that another launcher started, which share nothing but their user."""
    folder = Path(tempfile.gettempdir()) / f"lightning-flodl-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode) or status.st_mode & 0o077:
        raise UsageError(f"{folder} is not private to this user. Remove it, or set {VARIABLE}.")
    return keep(folder / "secret", make())
