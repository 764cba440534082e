"""Writes the command lines that carry out a probe's advice."""

import ipaddress
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from ..core.probe.advice import DEAL, MODE, WIRE_DTYPE, Plan
from ..core.probe.findings import Findings, Rank
from ..sidecar.config import DEFAULT_PORT, JOIN_SECONDS
from . import parsing
from .launch import Hosts
from .script import shell_line


@dataclass(frozen=True)
class Commands:
    """Holds what the user is to run and to change, in order to train as a probe advises.

    `launch` is to be run here, or on `host` if that is set. `joins` has the `join` line for each host that needs one,
    and `changes` what to change in each host's entry in the cluster file.
    """

    launch: str
    host: str | None
    joins: dict[str, str]
    changes: dict[str, str]


def _devices(ranks: Sequence[Rank]) -> str:
    return ",".join(rank.device for rank in ranks) or "0"


def _sizes(ranks: Sequence[Rank]) -> str:
    return ",".join(str(rank.micro_batch or "none") for rank in ranks)


def _placed(findings: Findings, ranks: Sequence[Rank]) -> list[str]:
    """The options `--devices` and `--micro-batch` for these ranks.

    Once any rank has a `micro_batch`, all are given theirs: the script's list goes by ranks that may have left.
    """
    in_pieces = ranks and any(rank.micro_batch for rank in (*findings.ranks, *ranks))
    return ["--devices", _devices(ranks), *(["--micro-batch", _sizes(ranks)] if in_pieces else [])]


def _overrides(given: Sequence[str], findings: Findings, plan: Plan) -> list[str]:
    before = findings.settings
    after = plan.settings
    values = {MODE: after.mode}
    if after.averaging.wire_dtype != "float32" or len({rank.host for rank in plan.ranks}) > 1:
        values[WIRE_DTYPE] = after.averaging.wire_dtype
    if after.pacing.deal != before.pacing.deal:
        values[DEAL] = after.pacing.deal
    if after.pacing.ratios != before.pacing.ratios:
        values["pacing.ratios"] = ",".join(f"{ratio:g}" for ratio in after.pacing.ratios or ()) or "none"
    if before.resilience.min_ranks > len(plan.ranks):
        values["resilience.min_ranks"] = str(len(plan.ranks))
    kept = [word for word in given if word.partition("=")[0] not in values]
    return [each for word in (*kept, *map("=".join, values.items())) for each in ("--set", word)]


def _change(findings: Findings, probed: Sequence[Rank], kept: Sequence[Rank]) -> str:
    keys = [f"devices: [{_devices(kept)}]"] * (len(kept) < len(probed))
    keys += [f"micro_batch: [{_sizes(kept)}]"] * any(rank.micro_batch for rank in (*findings.ranks, *kept))
    return ", ".join(keys) if kept else "remove it"


def _listening(bind: str, port: int) -> list[str]:
    return ["--bind", bind] * (bind != "*") + ["--port", str(port)] * (port != DEFAULT_PORT)


def _bind_elsewhere(bind: str) -> str:
    """The `--bind` for a launch on another host, which lacks this host's addresses.

    That host trains alone, so it need not listen beyond its loopback.
    """
    with suppress(ValueError):
        if ipaddress.ip_address(bind).is_loopback:
            return bind
    return bind if bind in (*parsing.EVERYWHERE, "localhost") else "127.0.0.1"


def _named(host: str) -> list[str]:
    return [f"--name={host}"] if host.startswith("-") else ["--name", host]


def _secret(options: Namespace) -> list[str]:
    return ["--secret-file", str(options.secret_file)] if options.secret_file else []


def of(hosts: Hosts, findings: Findings, plan: Plan, probed_port: int = DEFAULT_PORT) -> Commands:
    """`probed_port` is the one on which the probe has listened."""
    options = hosts.options
    far = [link.host for link in findings.links]
    kept = {host: [rank for rank in plan.ranks if rank.host == host] for host in far}
    own = [rank for rank in plan.ranks if rank.host not in far]
    ending = [*_overrides(options.set or (), findings, plan), *options.script]
    if len({rank.host for rank in plan.ranks}) == 1 and not own:
        listening = _listening(_bind_elsewhere(options.bind), options.port)
        return Commands(
            shell_line(["launch", *_placed(findings, plan.ranks), *listening, *ending]), plan.ranks[0].host, {}, {}
        )

    listed = [host.name for host in hosts.cluster.hosts]
    joining = [host for host in far if kept[host] and host not in listed]
    uses_file = any(kept.get(host) for host in listed)
    # A line for `join` must name the port, so there `--port 0` gives way to the one that was found free.
    port = probed_port if joining and not options.port else options.port
    words = ["launch", *_placed(findings, own), *_secret(options), *_listening(options.bind, port)]
    words += ["--join-timeout", f"{options.join_timeout:g}"] * (options.join_timeout != JOIN_SECONDS)
    words += ["--min-ranks", str(len(plan.ranks))] * bool(joining)
    words += ["--cluster", str(options.cluster)] * uses_file

    join = ["join", parsing.with_port(hosts.named, port), *_secret(options)]
    joins = {
        host: shell_line([*join, *_named(host), *_placed(findings, kept[host]), *options.script]) for host in joining
    }
    probed = {host: [rank for rank in findings.ranks if rank.host == host] for host in listed if uses_file}
    changes = {host: _change(findings, ranks, kept.get(host, [])) for host, ranks in probed.items()}
    return Commands(shell_line([*words, *ending]), None, joins, {host: text for host, text in changes.items() if text})
