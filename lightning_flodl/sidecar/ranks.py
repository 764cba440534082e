"""Starts a host's rank processes, and notices how they end."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import replace

from ..core.agent import Rank, Sighting
from ..core.protocol.messages import Attach, Exited
from ..wire import linux, output, secret
from ..wire.descriptors import DescriptorSocket
from ..wire.shared import Memory, Pulse
from .config import AGENT, AGENT_KEY, DEVICES, MICRO_BATCH, OVERRIDES, PROBE, SLOT, TRAINS_ALONE, AgentConfig
from .streams import Output, connect

_STARTUP = os.path.join(os.path.dirname(__file__), "startup")
# What the last output of a rank that never attached says of the cause.
_HINTS = {
    # Lightning raises these while it builds the Trainer, before the strategy has a say.
    rb"You requested gpu|can not run on your system|No supported gpu backend|`devices` selected": (
        '--devices decides a host\'s ranks: use Trainer(accelerator="auto", devices="auto")'
    ),
    # The second comes from a script that makes a process group of its own, as the Trainer of transformers does.
    TRAINS_ALONE.encode() + rb"|MASTER_ADDR`? (expected|env was not set)": (
        'It trains outside a cohort: use strategy="elche" with Lightning\'s Trainer or Fabric, '
        "or lightning_flodl.Cohort in a loop"
    ),
}


def environment(config: AgentConfig, rank: Rank) -> dict[str, str]:
    view = rank.seat.view
    slot = rank.seat.slot
    env = {name: value for name, value in os.environ.items() if name not in (secret.VARIABLE, output.TERMINALS)}
    env |= {AGENT: config.address, AGENT_KEY: config.key, SLOT: str(slot), "LOCAL_RANK": str(slot)}
    env |= {"RANK": str(rank.rank), "WORLD_SIZE": str(len(view.members)), "NODE_RANK": str(view.nodes[rank.rank])}
    if config.supervised:
        words = [word for word in config.overrides if word != PROBE]
        env |= {PROBE: "1", "WANDB_MODE": "disabled"} if PROBE in config.overrides else {}
        env |= {DEVICES: ",".join(config.devices), OVERRIDES: json.dumps(words), "PYTHONUNBUFFERED": "1"}
        env |= {MICRO_BATCH: str(config.micro_batches[slot])} if config.micro_batches else {}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, env.get("PYTHONPATH")]))
        if config.devices[slot] == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    return env


class Process:
    """Stands for one rank's process, which the agent either starts as its child or only watches."""

    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._child: subprocess.Popen[bytes] | None = None
        self.outputs: list[Output] = []
        self._pulse: Pulse | None = None
        self.descriptor_socket = DescriptorSocket()

    def start(self, command: list[str], config: AgentConfig, rank: Rank, host: str) -> None:
        env = environment(config, rank)
        arm = linux.dying_with_parent()
        cwd = config.cwd
        null = subprocess.DEVNULL
        ends: dict[int, int] = {}
        with ExitStack() as stack:
            for target in (output.STDOUT, output.STDERR) if config.supervised else ():
                passed_on, ends[target] = connect(target, lambda: output.encoded(f"[{host}:{rank.rank}] "))
                stack.callback(os.close, ends[target])
                self.outputs.append(passed_on)
            out = ends.get(output.STDOUT)
            err = ends.get(output.STDERR)
            self._child = subprocess.Popen(
                command, cwd=cwd, env=env, stdin=null, stdout=out, stderr=err, start_new_session=True, preexec_fn=arm
            )
        self._pid = self._child.pid

    def watch(self, attach: Attach, descriptor_socket: DescriptorSocket) -> None:
        self._pid = self._pid or attach.pid
        self.descriptor_socket = descriptor_socket
        with suppress(OSError):
            self._pulse = Pulse(Memory.receive(descriptor_socket, attach.pulse))
            self._pulse.touch()

    def sight(self) -> Sighting:
        """Look at the process, and show it that its agent lives."""
        state = linux.process_state(self._pid) if self._pid else "unknown"
        if self._child is None and state == "gone":
            return Sighting(ending=("its process ended", None))
        if self._child is not None and (code := self._child.poll()) is not None:
            if code < 0:
                return Sighting(ending=(f"its process was killed by signal {-code} ({signal.strsignal(-code)})", code))
            return Sighting(ending=(f"its process exited with code {code}", code))
        if self._pulse is None:
            return Sighting(stopped=state == "stopped")
        self._pulse.touch()
        beats, activity, _ = self._pulse.read()
        blocked = not self.outputs and output.is_blocked()  # The rank writes to the same streams as its agent.
        steps = self._pulse.read_steps()
        return Sighting(stopped=state == "stopped", blocked=blocked, beats=beats, activity=activity, steps=steps)

    def interrupt(self) -> None:
        if self._pulse:
            self._pulse.evict()
        self.signal(signal.SIGINT if self._pulse else signal.SIGKILL)

    def end_child(self) -> None:
        """Kill the process if it is the agent's child, and pass on its last output."""
        if self._child is not None:
            self.signal(signal.SIGKILL)  # Its DataLoader workers too.
            self._child.wait()
        for each in self.outputs:
            each.close()

    def reap(self, exited: Exited) -> Exited:
        """Add what the process left behind: its position, or a hint at the cause."""
        self.end_child()
        self.descriptor_socket.close()
        if self._pulse:
            return replace(exited, position=self._pulse.read()[2])
        hints = [hint for sign, hint in _HINTS.items() if any(re.search(sign, each.tail) for each in self.outputs)]
        return replace(exited, cause=". ".join([exited.cause, *hints]))

    def signal(self, number: int) -> None:
        if self._pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if self._child else os.kill)(self._pid, number)
