"""Keeps `states.json`, the list of where a run has saved, from which `launch --resume` finds the newest good state."""

import json
import logging
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..core.cohort.fits import Fit
from ..core.errors import UsageError
from ..core.protocol.messages import Identity
from ..core.values import JsonObject
from ..core.version import STATES_FORMAT, check_format
from . import files, recovery, stamps
from .writer import Writer

NAME = "states.json"
# Where runs have their folders unless they are told otherwise.
RUNS = Path("elche")
# The folder for the restart records of the checkpoints that ModelCheckpoints write.
RESTARTS = ".restarts"
MOST = 16
log = logging.getLogger(__name__)


@dataclass(frozen=True, order=True)
class State:
    """Names a saved file from which a run can resume. States sort from the oldest to the newest.

    `fit` numbers the script's fits. Of two states at one step, the `whole` one has the optimizer's state too.
    """

    fit: int
    step: int
    whole: bool
    path: str


def _is_good(state: State) -> bool:
    """Whether the state's file is there and not cut short.

    A URL, or what a CheckpointIO writes in a form of its own, cannot be judged, and passes.
    """
    if (path := files.local_path(state.path)) is None or path.is_dir():
        return True
    with suppress(OSError), open(path, "rb") as file:
        if recovery.is_recovery(file):
            return recovery.is_complete(file)
        head = file.read(2)
        return bool(head) and (head != b"PK" or zipfile.is_zipfile(file))
    return False


def run_of(path: str) -> str:
    """The run that wrote a shutdown checkpoint, as the metadata beside that file name it, or ""."""
    with suppress(OSError, ValueError):
        return str(json.loads(files.metadata_path(path).read_bytes()).get("run", ""))
    return ""


def restart_path(folder: str | Path, fit: int, step: int) -> Path:
    return Path(folder, RESTARTS, f"fit{fit}-step{step}")


def _fit_of(stored: JsonObject) -> Fit:
    return Fit(stored["number"], Identity(**stored["identity"]), stored["loggers"], stored["job"], stored["finished"])


def _stored_fit(fit: Fit) -> dict[str, object]:
    return vars(fit) | {"identity": vars(fit.identity)}


def _write_restart(path: Path, record: str, needed: set[Path]) -> None:
    try:
        with files.atomic(path) as file:
            file.write(record.encode())
        for other in set(path.parent.iterdir()) - needed:
            other.unlink()
    except OSError as error:
        log.warning("cannot write %s: %s", path, error)


def _write_list(path: Path, text: str) -> None:
    try:
        with files.atomic(path) as file:
            file.write(text.encode())
    except OSError as error:
        log.debug("cannot write %s: %s", path, error)  # The record's own warning tells of that.


class States:
    """Holds the content of one folder's `states.json`, and finds the newest state to resume from.

    A stop's checkpoints are also looked for in the places given to `look_in`, since ranks write those when the
    coordinator is gone. Their metadata name the `run`, which keeps its first name through every resume. The other
    `hosts` may hold a newer state than any here. `files` says where this host has each checkpoint, by the path that the
    ranks know it by. Whatever is written goes through the `writer`.
    """

    def __init__(self, folder: Path, run: str, script: Sequence[str] = (), writer: Writer | None = None) -> None:
        self.writer = writer or Writer()
        self.folder = folder
        self.run = run
        self.script = list(script)
        self._places = [str(folder)]
        self._saved: list[State] = []
        self.fits: dict[int, Fit] = {}
        self.hosts: list[str] = []
        self.files: dict[str, str] = {}

    @classmethod
    def read(cls, folder: Path, writer: Writer | None = None) -> "States":
        """A folder without the file, as release 0.2.0 left it, has a run with no name."""
        states = cls(folder, "", writer=writer)
        path = folder / NAME
        if not path.exists():
            return states
        try:
            stored = json.loads(path.read_bytes())
            check_format(stored.get("version"), STATES_FORMAT, str(path), UsageError)
            states.script = stored["script"]
            states.run = stored["run"]
            states._places = [str(folder / place) for place in stored["places"]]
            states._saved = [State(**each | {"path": states._found(each["path"])}) for each in stored["saved"]]
            states.fits = {each["number"]: _fit_of(each) for each in stored.get("fits", ())}
            states.hosts = list(stored.get("hosts", ()))
            states.files = {path: states._found(file) for path, file in stored.get("files", {}).items()}
        except UsageError:
            raise
        except (OSError, ValueError, AttributeError, LookupError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error!r}). Delete it to resume from the last stop.") from error
        return states

    def look_in(self, *places: Path) -> None:
        self._places = list(dict.fromkeys([*self._places, *map(str, places)]))
        self.write()

    def add(self, path: str, fit: int, step: int, *, whole: bool = True) -> None:
        if any(each.path == path and each.fit > fit and stamps.is_set_aside(path, each.fit) for each in self._saved):
            return self.write()
        others = [state for state in self._saved if state.path != path]
        self._saved = [*sorted(others)[-MOST:], State(fit, step, whole, path)]
        self.write()

    def put_back(self) -> None:
        """The last saved fit gets the files that earlier ones have set aside while they ran again."""
        last = max((state.fit for state in self._saved), default=0)
        for path in {*self.files.values(), *(state.path for state in self._saved)} if last > 1 else ():
            stamps.put_back(path, last)

    def keep_restart(self, fit: int, step: int, record: str) -> None:
        """Write the record that goes with the checkpoints of a step, and delete those that no state needs."""
        path = restart_path(self.folder, fit, step)
        needed = {path, *(restart_path(self.folder, state.fit, state.step) for state in self._saved)}
        self.writer.submit(partial(_write_restart, path, record, needed))

    def newest(self) -> State | None:
        found: dict[str, State | None] = {state.path: state for state in self._saved}
        found.update(self._stops())
        return next(filter(_is_good, sorted(filter(None, found.values()), reverse=True)), None)

    def _stops(self) -> Iterator[tuple[str, State | None]]:
        """The path and state of each file that a stop has saved. The state is None if another run wrote the file."""
        for record in (record for place in self._places for record in Path(place).glob(f"*{files.METADATA}")):
            with suppress(OSError, ValueError, LookupError, TypeError):
                facts = json.loads(record.read_bytes())
                path = str(record).removesuffix(files.METADATA)
                state = State(facts.get("fit", 1), int(facts["step"]), facts["kind"] == "checkpoint", path)
                is_ours = self._is_ours(facts.get("run"), path)
                if is_ours and "about_fit" in facts:  # On another host than the launcher's, nothing else tells of it.
                    self.fits.setdefault(state.fit, _fit_of(facts["about_fit"]))
                yield path, state if is_ours else None

    def _is_ours(self, run: str | None, path: str) -> bool:
        """Release 0.2.0 named no run, so its stop counts once a resume has taken it up."""
        return not self.run or run == self.run or (run is None and any(state.path == path for state in self._saved))

    def _found(self, path: str) -> str:
        return str(self.folder / path) if files.local_path(path) else path

    def _stored(self, path: str) -> str:
        """A path within the folder is stored as a relative one, so that the folder can be moved."""
        return str(Path(path).relative_to(self.folder)) if Path(path).is_relative_to(self.folder) else path

    def write(self) -> None:
        """This runs at every checkpoint. `asdict` and an indent would each make it several times slower."""
        saved = [vars(state) | {"path": self._stored(state.path)} for state in self._saved]
        content = {
            "version": STATES_FORMAT,
            "script": self.script,
            "run": self.run,
            "saved": saved,
            "places": list(map(self._stored, self._places)),
            "fits": list(map(_stored_fit, self.fits.values())),
            "hosts": self.hosts,
            "files": {path: self._stored(file) for path, file in self.files.items()},
        }
        self.writer.submit(partial(_write_list, self.folder / NAME, json.dumps(content)))
