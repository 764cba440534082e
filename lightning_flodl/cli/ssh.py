"""Runs one of our commands on a host of the cluster file, over the system's ssh."""

import os
import re
import secrets
import shlex
import subprocess
from contextlib import suppress

from ..core.errors import UsageError
from ..wire import output
from .cluster import Cluster, RemoteHost
from .parsing import EVERYWHERE, with_port
from .script import strategy_variable

COORDINATOR = "\0"  # Stands in a command for the address at which that host reaches the launcher.
SSH_FAILED = 255
_NEWLINE = r"nl=$(printf '\n.'); nl=${nl%.}"


def quoted_path(path: str) -> str:
    """Quote a path for the remote shell, so that a leading `~` still means the remote user's home."""
    home = path == "~" or path.startswith("~/")
    return f'"$HOME"{shlex.quote(path[1:]) if path[1:] else ""}' if home else shlex.quote(path)


def client(cluster: Cluster, tunnel: str = "") -> list[str]:
    """The ssh command with our options, which win over what the user's config says for a login.

    `tunnel` is the argument of `-R`, if any.
    """
    options = ["BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=30", "RemoteCommand=none", "RequestTTY=no"]
    # The user's own session may hold the ports that the config forwards. ssh can drop those forwards only together
    # with ours, so beside a tunnel they are allowed to fail.
    options += ["ExitOnForwardFailure=no", f"ClearAllForwardings={'no' if tunnel else 'yes'}"]
    forward = ["-R", tunnel] if tunnel else []
    config = ["-F", cluster.ssh_config] if cluster.ssh_config else []
    return ["ssh", *config, *(word for option in options for word in ("-o", option)), *forward]


def running(cluster: Cluster, host: RemoteHost, script: str, tunnel: str = "") -> list[str]:
    return [*client(cluster, tunnel), "--", host.address, f"sh -c {shlex.quote(script)}"]


def is_behind_another(cluster: Cluster, host: RemoteHost) -> bool:
    """Whether ssh reaches the host through a proxy or a jump host.

    Such a host sees our connection come from the one between, and may have no route to us.
    """
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run([*client(cluster), "-G", "--", host.address], capture_output=True, timeout=10).stdout
        return bool(re.search(rb"^proxy(jump|command) (?!none$)", shown, re.MULTILINE))
    return False


def command(cluster: Cluster, host: RemoteHost, words: list[str], bind: str, port: int) -> list[str]:
    tunnel = ""
    everywhere = bind in EVERYWHERE
    if host.tunnel or (not cluster.coordinator and is_behind_another(cluster, host)):
        far_port = 20000 + secrets.randbelow(10000)
        target = with_port("127.0.0.1" if everywhere else bind, port)
        tunnel = f"127.0.0.1:{far_port}:{target}"
        address = f"127.0.0.1:{far_port}"
    elif cluster.coordinator or not everywhere:
        address = shlex.quote(with_port(cluster.coordinator or bind, port))
    else:
        address = f'"[${{SSH_CLIENT%% *}}]:{port}"'  # Where this very connection came from.
    arguments = " ".join(address if word == COORDINATOR else shlex.quote(word) for word in words)
    # The variables, the secret among them, come on stdin: any user of a host can read its command lines.
    script = (
        f'IFS= read -r variables && eval "$variables" && cd {quoted_path(host.directory or os.getcwd())} && '
        f"exec {quoted_path(host.python)} -m lightning_flodl {arguments}"
    )
    return running(cluster, host, script, tunnel)


def start(words: list[str], variables: dict[str, str], *, capture: bool = False) -> subprocess.Popen[bytes]:
    """Start ssh, and send it the variables on stdin.

    Stdin stays open, so that the far side sees when the launcher is gone.
    """
    stream = subprocess.PIPE if capture else None
    variables = variables if capture else output.terminal_variables() | strategy_variable() | variables
    try:
        process = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=stream, stderr=stream, start_new_session=True)
    except FileNotFoundError as error:
        raise UsageError("A cluster file needs the `ssh` command, which is not on PATH. Install OpenSSH.") from error
    assert process.stdin is not None
    line = "; ".join([_NEWLINE, *(f"export {name}={shlex.quote(value)}" for name, value in variables.items())])
    line = line.replace("\n", "'\"$nl\"'")  # A secret may have several lines, and the far side reads one.
    with suppress(BrokenPipeError):  # ssh has failed already, and its exit code will say so.
        process.stdin.write(f"{line}\n".encode())
        process.stdin.flush()
    return process


def explain(host: RemoteHost, code: int) -> str:
    if code == SSH_FAILED:
        fix = f"Check that `ssh {host.address} true` works without a prompt, with a key or an agent."
        return f"ssh to {host.address} failed. {fix}"
    forwarding = " Its tunnel needs an sshd with AllowTcpForwarding." if host.tunnel else ""
    return (
        f"The command on {host.name} ended with code {code}. Check its `directory`, and that its `python` "
        f"({host.python}) has lightning-flodl; `flodl-lightning doctor --cluster` tests both.{forwarding}"
    )
