"""`probe` on the hosts of a cluster file."""

import json
import shlex

import pytest

from lightning_flodl.cli.main import parse
from rig.processes import CLI
from tests.hosts.test_namespaces import cluster, network  # noqa: F401

from .runs import Probe


@pytest.mark.long
def test_listed_hosts_beside_a_launcher_that_only_coordinates(network, cluster, processes):  # noqa: F811
    probe = Probe(processes, fits=[4, 4])
    command = [*network.on(0), *CLI, "probe", "--json", "--devices", 0, *cluster(), *probe.script]
    processes.start("sh", "-c", 'exec "$@" > answer', "sh", *command).succeeds()
    report = json.loads((probe.folder / "answer").read_text())
    assert sorted(link["host"] for link in report["links"]) == ["one", "two"]
    assert report["cluster_changes"] == dict.fromkeys(("one", "two"), "micro_batch: [4]")
    assert parse(shlex.split(report["command"])[1:]).devices == "0"
    assert not [path for name in ("one", "two") for path in (probe.folder / f"it's {name}").iterdir()]
