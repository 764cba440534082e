"""Reads and checks the cluster file, which lists the hosts that `launch` starts over ssh."""

import os
import re
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path

from ..core.errors import UsageError, quoted, shortened
from ..core.options import suggest
from ..core.values import SWITCHES, JsonObject
from ..core.version import CLUSTER_FORMAT, check_format
from . import parsing, yaml_file

MOST_HOSTS = 1024
_NULLS = ("", "~", "null")


@dataclass(frozen=True)
class RemoteHost:
    """Holds one host's entry in the cluster file."""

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
    """Holds the content of a cluster file. Without a file, it has no hosts."""

    hosts: tuple[RemoteHost, ...] = ()
    coordinator: str | None = None
    ssh_config: str | None = None


def _mapping(value: object, known: list[str], where: str) -> JsonObject:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a mapping with the keys {', '.join(known)}; found {quoted(value)}.")
    for key in value:
        if key not in known:
            raise UsageError(f"{where} has an unknown key {quoted(key)}. {suggest(key, known)}")
    return {key: each for key, each in value.items() if each not in _NULLS}


def _word(value: object, where: str) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise UsageError(f"{where} must be one line of text; found {quoted(value)}.")
    return value


def _destination(address: str, where: str) -> str:
    """Check an address, and return it in the form that ssh takes. ssh takes brackets and a port only in a URL."""
    if not re.fullmatch(r"[^\s-]\S{0,1000}", address):
        raise UsageError(
            f"{where}: address {quoted(address)} is not an ssh destination. Put options in your ssh config."
        )
    if re.fullmatch(r"([^:]*|[^:]*\[.*\]):[0-9]+", address):
        raise UsageError(
            f"{where}: address {quoted(address)} has a port. Put ssh:// before it, or use your ssh config."
        )
    return re.sub(r"^([^:]*@)?\[(.*)\]$", r"\1\2", address)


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
    address = words["address"] = _destination(words["address"], where)
    if words.get("devices", "auto").lower() != "auto" and not parsing.devices(words["devices"], f"{where}: devices"):
        raise UsageError(f"{where}: devices is 0, so the host has nothing to do. Remove it, or give it a device.")
    parsing.micro_batches(words.get("micro_batch"), None, f"{where}: micro_batch")
    switches = {name: words.pop(name, "false") for name in ("tunnel", "sync")}
    for name, word in switches.items():
        if word.lower() not in SWITCHES:
            raise UsageError(f"{where}: {name} {quoted(word)} is not valid: use true or false.")
    if not isinstance(env, dict) or not all(re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) for name in env):
        raise UsageError(f"{where}: env must map names to values, such as `OMP_NUM_THREADS: 4`; found {quoted(env)}.")
    words["name"] = parsing.host_name(words.get("name", address.rpartition("@")[2]), f"{where}: name")
    variables = {name: _word(value, f"{where}: env {shortened(name)}") for name, value in env.items()}
    return RemoteHost(
        **words, env=variables, tunnel=SWITCHES[switches["tunnel"].lower()], sync=SWITCHES[switches["sync"].lower()]
    )


def read(path: Path) -> Cluster:
    document = yaml_file.load(path)
    version = document.get("version", "1") if isinstance(document, dict) else "1"
    version = (
        int(float(version)) if isinstance(version, str) and re.fullmatch(r"[0-9]{1,9}(\.0)?", version) else version
    )
    check_format(version, CLUSTER_FORMAT, f"The cluster file {path}", UsageError)
    values = _mapping(document, ["version", "hosts", "coordinator", "ssh_config"], str(path))
    if not isinstance(values.get("hosts"), list) or not values["hosts"]:
        raise UsageError(f"{path} lists no hosts. Under `hosts:`, start each with `- address: NAME`.")
    if len(values["hosts"]) > MOST_HOSTS:
        raise UsageError(
            f"{path} lists {len(values['hosts']):,} hosts, and may list {MOST_HOSTS:,}. Let others `join`."
        )
    hosts = tuple(_host(entry, f"{path}: host {number}") for number, entry in enumerate(values["hosts"], 1))
    if repeated := [name for name, count in Counter(host.name for host in hosts).items() if count > 1]:
        raise UsageError(f"{path} has two hosts called {quoted(repeated[0])}. Remove one, or give each a `name`.")
    words = {key: _word(values[key], f"{path}: {key}") for key in ("coordinator", "ssh_config") if values.get(key)}
    if "coordinator" in words:
        words["coordinator"] = parsing.host_alone(words["coordinator"], f"{path}: coordinator")
    if "ssh_config" in words:
        words["ssh_config"] = str(path.parent / os.path.expanduser(words["ssh_config"]))
    return Cluster(hosts, **words)
