"""The cluster file: the hosts that `launch` starts over ssh."""

from __future__ import annotations

import codecs
import re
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


@dataclass(frozen=True)
class Cluster:
    hosts: tuple[RemoteHost, ...] = ()
    coordinator: str | None = None
    ssh_config: str | None = None


class _Loader(yaml.BaseLoader):
    """Reads every value as text, so that `2` and `"2"` are the same, and a host called `no` keeps its name."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.construct_object(key_node, True), self.construct_object(value_node, True)
            if not isinstance(key, str) or key in own:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key!r} is repeated, or is no word", problem_mark=key_node.start_mark
                )
            if key == "<<" and isinstance(value, dict):
                merged |= value
            else:
                own[key] = value
        return merged | own


def _text_of(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the cluster file {path}: {error.strerror}. Check the path.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeError as error:
        line = raw[: getattr(error, "start", 0)].count(b"\n") + 1
        raise UsageError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error
    for number, line_text in enumerate(text.splitlines(), 1):
        if odd := re.search("[\u00a0\u200b\u2018\u2019\u201c\u201d]", line_text.partition("#")[0]):
            raise UsageError(
                f"{path}, line {number}, has the character U+{ord(odd[0]):04X}, a typographic quote or space. "
                "Type a plain one."
            )
    return "\n".join(line.rstrip() for line in text.rstrip("\x1a").splitlines())


def _mapping(value: Any, known: list[str], where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a mapping with the keys {', '.join(known)}; found {value!r}.")
    for key in value:
        if key not in known:
            raise UsageError(f"{where} has an unknown key {key!r}. {suggest(key, known)}")
    return {key: each for key, each in value.items() if each not in _NULLS}


def _word(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise UsageError(f"{where} must be one line of text; found {value!r}.")
    return value


def _host(entry: Any, where: str) -> RemoteHost:
    values = _mapping(
        {"address": entry} if isinstance(entry, str) else entry, [f.name for f in fields(RemoteHost)], where
    )
    if "address" not in values:
        raise UsageError(f"{where} has no address. Add one, as you would give it to ssh.")
    if isinstance(values.get("devices"), list):
        values["devices"] = ",".join(_word(each, f"{where}: devices") for each in values["devices"])
    env = values.pop("env", {})
    words = {key: _word(value, f"{where}: {key}").strip() for key, value in values.items()}
    if not re.fullmatch(r"[^\s-]\S*", words["address"]):
        raise UsageError(
            f"{where}: address {words['address']!r} is not an ssh destination. Put options in your ssh config."
        )
    if words.get("devices", "auto").lower() != "auto" and not parsing.devices(words["devices"], f"{where}: devices"):
        raise UsageError(f"{where}: devices is 0, so the host has nothing to do. Remove it, or give it a device.")
    tunnel = words.pop("tunnel", "false")
    if tunnel.lower() not in _SWITCH:
        raise UsageError(f"{where}: tunnel {tunnel!r} is not valid: use true or false.")
    if not isinstance(env, dict) or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in env):
        raise UsageError(
            f"{where}: env must map variable names to values, such as `OMP_NUM_THREADS: 4`; found {env!r}."
        )
    words.setdefault("name", words["address"].rpartition("@")[2])
    variables = {name: _word(value, f"{where}: env {name}") for name, value in env.items()}
    return RemoteHost(**words, env=variables, tunnel=_SWITCH[tunnel.lower()])


def read(path: Path) -> Cluster:
    text = _text_of(path)
    try:
        document = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        tabs = " Indent with spaces, not tabs." if re.search(r"^ *\t", text, re.MULTILINE) else ""
        where = f"{path}, line {mark.line + 1}," if mark else str(path)
        raise UsageError(f"{where} is not valid YAML: {getattr(error, 'problem', error)}.{tabs}") from error
    version = document.get("version", "1") if isinstance(document, dict) else "1"
    try:
        check_format(int(version) if str(version).isdecimal() else version, CLUSTER_FORMAT, f"The cluster file {path}")
    except ValueError as error:
        raise UsageError(str(error)) from error
    values = _mapping(document, ["version", "hosts", "coordinator", "ssh_config"], str(path))
    if not isinstance(values.get("hosts"), list) or not values["hosts"]:
        raise UsageError(f"{path} lists no hosts. Under `hosts:`, start each with `- address: NAME`.")
    hosts = tuple(_host(entry, f"{path}: host {number}") for number, entry in enumerate(values["hosts"], 1))
    names = [host.name for host in hosts]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{path} has two hosts called {repeated[0]!r}. Remove one, or give each a `name`.")
    coordinator, ssh_config = (
        values.get(key) and _word(values[key], f"{path}: {key}") for key in ("coordinator", "ssh_config")
    )
    if ssh_config:
        ssh_config = str(path.parent / Path(ssh_config).expanduser())
    return Cluster(hosts, coordinator, ssh_config)
