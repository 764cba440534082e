"""The cluster file: the hosts that `launch` starts over ssh."""

import re
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from ..core.errors import UsageError
from ..core.options import suggest
from ..core.version import CLUSTER_FORMAT, check_format
from . import parsing

_SWITCH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NULLS = ("", "~", "null")


@dataclass(frozen=True)
class RemoteHost:
    address: str
    name: str
    devices: str = "auto"
    directory: str | None = None
    python: str = "python3"
    env: dict[str, str] = field(default_factory=dict)
    tunnel: bool = False
    micro_batch: str | None = None
    sync: bool = False


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[RemoteHost, ...] = ()
    coordinator: str | None = None
    ssh_config: str | None = None


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that `2` and `"2"` are the same, and a host called `no` keeps its name."""

    def __init__(self, raw: bytes) -> None:
        super().__init__(raw)
        self.buffer = re.sub(r"[ \t]+(?=[\r\n\0])", "", self.buffer)  # PyYAML refuses a tab at a line's end.
        for number, line in enumerate(self.buffer.splitlines(), 1):
            if odd := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line.partition("#")[0]):
                character = f"U+{ord(odd[0]):04X}, a typographic quote or space"
                raise UsageError(f"line {number}, has the character {character}. Type a plain one.")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        merged: dict[Hashable, object] = {}
        own: dict[Hashable, object] = {}
        for key_node, value_node in node.value:
            key, value = self.construct_object(key_node, True), self.construct_object(value_node, True)
            if not isinstance(key, str) or key in own:
                problem = f"the key {key!r} is repeated, or is no word"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key_node.start_mark)
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own


def _load(path: Path) -> object:
    try:
        raw = path.read_bytes().rstrip(b"\x1a")
        return yaml.load(raw, _Loader)
    except OSError as error:
        raise UsageError(f"Cannot read the cluster file {path}: {error.strerror}. Check the path.") from error
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from None
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}, is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f"{path}, line {error.problem_mark.line + 1}," if error.problem_mark else str(path)
        tabs = " Indent with spaces, not tabs." if re.search(rb"^ *\t", raw.replace(b"\0", b""), re.MULTILINE) else ""
        raise UsageError(f"{where} is not valid YAML: {error.problem}.{tabs}") from error


def _mapping(value: object, known: list[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a mapping with the keys {', '.join(known)}; found {value!r}.")
    for key in value:
        if key not in known:
            raise UsageError(f"{where} has an unknown key {key!r}. {suggest(key, known)}")
    return {key: each for key, each in value.items() if each not in _NULLS}


def _word(value: object, where: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise UsageError(f"{where} must be one line of text; found {value!r}.")
    return value


def _host(entry: object, where: str) -> RemoteHost:
    entry = {"address": entry} if isinstance(entry, str) else entry
    values = _mapping(entry, [each.name for each in fields(RemoteHost)], where)
    if "address" not in values:
        raise UsageError(f"{where} has no address. Add one, as you would give it to ssh.")
    if isinstance(values.get("devices"), list):
        listed = ",".join(_word(each, f"{where}: devices") for each in values["devices"])
        values["devices"] = f"cuda:{listed}" if listed.isdecimal() else listed
    if isinstance(values.get("micro_batch"), list):
        values["micro_batch"] = ",".join(_word(each, f"{where}: micro_batch") for each in values["micro_batch"])
    env = values.pop("env", {})
    words = {key: _word(value, f"{where}: {key}").strip() for key, value in values.items()}
    if not re.fullmatch(r"[^\s-]\S*", address := words["address"]):
        raise UsageError(f"{where}: address {address!r} is not an ssh destination. Put options in your ssh config.")
    if words.get("devices", "auto").lower() != "auto" and not parsing.devices(words["devices"], f"{where}: devices"):
        raise UsageError(f"{where}: devices is 0, so the host has nothing to do. Remove it, or give it a device.")
    parsing.micro_batches(words.get("micro_batch"), None, f"{where}: micro_batch")
    switches = {name: words.pop(name, "false") for name in ("tunnel", "sync")}
    for name, word in switches.items():
        if word.lower() not in _SWITCH:
            raise UsageError(f"{where}: {name} {word!r} is not valid: use true or false.")
    if not isinstance(env, dict) or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in env):
        raise UsageError(f"{where}: env must map names to values, such as `OMP_NUM_THREADS: 4`; found {env!r}.")
    words.setdefault("name", address.rpartition("@")[2])
    variables = {name: _word(value, f"{where}: env {name}") for name, value in env.items()}
    return RemoteHost(
        **words, env=variables, tunnel=_SWITCH[switches["tunnel"].lower()], sync=_SWITCH[switches["sync"].lower()]
    )


def read(path: Path) -> Cluster:
    document = _load(path)
    version = document.get("version", "1") if isinstance(document, dict) else "1"
    version = int(version) if str(version).isdecimal() else version
    check_format(version, CLUSTER_FORMAT, f"The cluster file {path}", UsageError)
    values = _mapping(document, ["version", "hosts", "coordinator", "ssh_config"], str(path))
    if not isinstance(values.get("hosts"), list) or not values["hosts"]:
        raise UsageError(f"{path} lists no hosts. Under `hosts:`, start each with `- address: NAME`.")
    hosts = tuple(_host(entry, f"{path}: host {number}") for number, entry in enumerate(values["hosts"], 1))
    names = [host.name for host in hosts]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{path} has two hosts called {repeated[0]!r}. Remove one, or give each a `name`.")
    words = {key: _word(values[key], f"{path}: {key}") for key in ("coordinator", "ssh_config") if values.get(key)}
    if "ssh_config" in words:
        words["ssh_config"] = str(path.parent / Path(words["ssh_config"]).expanduser())
    return Cluster(hosts, **words)
