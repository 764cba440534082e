"""A host's rank processes: starting them, passing on their output, and noticing how they end."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..core.agent import Rank, Sighting
from ..core.protocol.messages import Attach, Exited
from ..wire import linux, output, secret
from ..wire.courier import Courier
from ..wire.shared import Memory, Pulse
from .config import AGENT, AGENT_KEY, DEVICES, MICRO_BATCH, OVERRIDES, PROBE, SLOT, AgentConfig

_TAIL_BYTES = 2000
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
# Lightning raises these while it builds the Trainer, before the strategy has a say.
_NO_DEVICE = re.compile(rb"You requested gpu|can not run on your system|No supported gpu backend|`devices` selected")


class Output:
    """Passes a pipe on to one of our streams, with a prefix on each line."""

    def __init__(self, fd: int, target: int, prefix: Callable[[], bytes]) -> None:
        os.set_blocking(fd, False)
        self.fd, self._target, self._prefix = fd, target, prefix
        self.tail = self._rest = b""
        self.ended = False

    def pump(self) -> None:
        try:
            data = os.read(self.fd, 2**16)
        except BlockingIOError:
            return
        self.ended = not data
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        text = self._rest + data
        end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        lines, self._rest = _LINE.findall(text[:end]), text[end:]
        if self._rest and (not data or len(self._rest) > 2**16):
            lines, self._rest = [*lines, self._rest + b"\n"], b""
        output.outlet(self._target).write(b"".join(self._prefix() + line if line.strip() else line for line in lines))


def environment(config: AgentConfig, rank: Rank) -> dict[str, str]:
    view, slot = rank.seat.view, rank.seat.slot
    env = {name: value for name, value in os.environ.items() if name != secret.VARIABLE}
    env |= {AGENT: config.address, AGENT_KEY: config.key, SLOT: str(slot), "LOCAL_RANK": str(slot)}
    env |= {"RANK": str(rank.rank), "WORLD_SIZE": str(len(view.members)), "NODE_RANK": str(view.nodes[rank.rank])}
    if config.supervised:
        words = [word for word in config.overrides if word != PROBE]
        env |= {PROBE: "1", "WANDB_MODE": "disabled"} if PROBE in config.overrides else {}
        env |= {DEVICES: ",".join(config.devices), OVERRIDES: json.dumps(words), "PYTHONUNBUFFERED": "1"}
        env |= {MICRO_BATCH: str(config.micro_batches[slot])} if config.micro_batches else {}
        if config.devices[slot] == "cpu":
            env |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}
    return env


class Process:
    """The process in one slot. The agent is its parent, or only watches it."""

    def __init__(self, pid: int | None) -> None:
        self._pid = pid
        self._child: subprocess.Popen[bytes] | None = None
        self.outputs: list[Output] = []
        self._pulse: Pulse | None = None
        self.courier = Courier()

    def start(self, command: list[str], config: AgentConfig, rank: Rank, host: str) -> None:
        stream = subprocess.PIPE if config.supervised else None
        env, arm, cwd, null = environment(config, rank), linux.dying_with_parent(), config.cwd, subprocess.DEVNULL
        self._child = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=null, stdout=stream, stderr=stream, start_new_session=True, preexec_fn=arm
        )
        self._pid = self._child.pid
        for pipe, target in ((self._child.stdout, output.STDOUT), (self._child.stderr, output.STDERR)):
            if pipe is not None:
                self.outputs.append(Output(pipe.fileno(), target, lambda: output.encoded(f"[{host}:{rank.rank}] ")))

    def watch(self, attach: Attach, courier: Courier) -> None:
        self._pid, self.courier = self._pid or attach.pid, courier
        with suppress(OSError):
            self._pulse = Pulse(Memory.receive(courier, attach.pulse))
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
        return Sighting(stopped=state == "stopped", blocked=blocked, beats=beats, activity=activity)

    def interrupt(self) -> None:
        if self._pulse:
            self._pulse.evict()
        self.signal(signal.SIGINT if self._pulse else signal.SIGKILL)

    def end_child(self) -> None:
        if self._child is not None:
            self.signal(signal.SIGKILL)  # Its DataLoader workers too.
            self._child.wait()

    def reap(self, exited: Exited) -> Exited:
        """Pass on the last output, and add what the process left behind: its position, or a hint at the cause."""
        self.end_child()
        self.courier.close()
        for each in self.outputs:
            each.pump()
            each.pump()
        if self._pulse:
            return replace(exited, position=self._pulse.read()[2])
        if any(_NO_DEVICE.search(each.tail) for each in self.outputs):
            hint = '--devices decides a host\'s ranks: use Trainer(accelerator="auto", devices="auto")'
            return replace(exited, cause=f"{exited.cause}. {hint}")
        return exited

    def signal(self, number: int) -> None:
        if self._pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                (os.killpg if self._child else os.kill)(self._pid, number)
