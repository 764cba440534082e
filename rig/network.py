"""Hosts as network namespaces on one switch, which is in a namespace too. This machine's own network is untouched."""

import json
import os
import shutil
import subprocess
import tempfile
import uuid
from contextlib import suppress

from rig.processes import wait_until


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, timeout=30).stdout


def why_not():
    """The reason why namespaces cannot be had here, or None."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        return "network namespaces need root and iproute2"
    try:
        Network(1).close()
    except subprocess.CalledProcessError as error:
        return f"network namespaces are not to be had: {error.stderr.strip()}"
    return None


class Network:
    """With `delay_ms`, there are two hosts, and wirefilter delays each direction by that much."""

    def __init__(self, hosts, delay_ms=0):
        stem = f"flodl{uuid.uuid4().hex[:6]}"
        self.names = [f"{stem}h{host}" for host in range(hosts)]
        self._switch = f"{stem}sw"
        self._helpers = []
        self._folder = tempfile.TemporaryDirectory()
        try:
            self._build(delay_ms)
        except BaseException:
            self.close()
            raise

    def _build(self, delay_ms):
        switch = ("ip", "-n", self._switch)
        _run("ip", "netns", "add", self._switch)
        for bridge in ("br0", "br1"):
            _run(*switch, "link", "add", bridge, "up", "type", "bridge")
        for host, name in enumerate(self.names):
            _run("ip", "netns", "add", name)
            _run(*switch, "link", "add", f"port{host}", "type", "veth", "peer", "name", "eth0", "netns", name)
            _run(*switch, "link", "set", f"port{host}", "master", "br1" if delay_ms and host else "br0", "up")
            _run("ip", "-n", name, "addr", "add", f"{self.address(host)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _run("ip", "-n", name, "link", "set", device, "up")
        if delay_ms:
            for tap, bridge in (("tapa", "br0"), ("tapb", "br1")):
                _run(*switch, "tuntap", "add", tap, "mode", "tap")
                _run(*switch, "link", "set", tap, "master", bridge, "up")
            hub = f"{self._folder.name}/hub"
            self._help("vde_switch", "--hub", "--tap", "tapa", "--sock", hub)
            wait_until(lambda: os.path.exists(f"{hub}/ctl"), "vde_switch", 10)
            self._help("wirefilter", "-v", f"{hub}:tap://tapb", "-d", str(delay_ms))

    def _help(self, *command):
        quiet = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._helpers.append(subprocess.Popen(["ip", "netns", "exec", self._switch, *command], **quiet))

    def address(self, host):
        return f"10.77.0.{host + 1}"

    def on(self, host):
        """The words that run a command on that host."""
        return ["ip", "netns", "exec", self.names[host]]

    def limit(self, mbit):
        for host in range(len(self.names)):
            _run(
                *self.on(host), *f"tc qdisc replace dev eth0 root tbf rate {mbit}mbit burst 128kb latency 20ms".split()
            )

    def connect(self, host, connected):
        """Packets vanish without a trace while a host is not connected."""
        _run(
            "ip", "-n", self._switch, "link", "set", f"port{host}", *(("master", "br0") if connected else ("nomaster",))
        )

    def traffic(self, host):
        """The bytes that the host has sent and received."""
        counters = json.loads(_run("ip", "-n", self.names[host], "-s", "-j", "link", "show", "eth0"))[0]["stats64"]
        return counters["tx"]["bytes"], counters["rx"]["bytes"]

    def close(self):
        for helper in self._helpers:
            helper.kill()
            helper.communicate()
        for name in (*self.names, self._switch):
            with suppress(subprocess.CalledProcessError):
                _run("ip", "netns", "del", name)
        self._folder.cleanup()
