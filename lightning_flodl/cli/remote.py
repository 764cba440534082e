"""Implements `status`, `start` and `stop`, the commands that talk to a running coordinator."""

import http.client
import json
import sys
import time
from argparse import Namespace
from contextlib import closing
from typing import cast

import zmq

from ..core.errors import UsageError, harmless, shortened
from ..core.protocol.messages import Control, Finish
from ..sidecar import uplink
from ..views import text
from ..views.figures import Figures
from ..views.record import Row, as_text
from ..wire import secret as secrets
from . import parsing
from .console import say

ANSWER_SECONDS = 5.0
WATCH_SECONDS = 1.0
_MAX_ANSWER = 2**16
_HOW_TO_SEE_MORE = f"To see hosts, ranks and speeds, pass --secret-file or set {secrets.VARIABLE}."


def _ask(address: str, secret: str, verb: str) -> str:
    context = zmq.Context()
    deadline = time.monotonic() + ANSWER_SECONDS
    try:
        endpoint = uplink.dial(context, f"tcp://{address}", secret, deadline, bool)
        endpoint.send(Control(verb))
        answer = uplink.expect(Finish, endpoint, address, deadline, bool)
        endpoint.close()
    finally:
        context.destroy()
    if not answer.ok:
        raise UsageError(answer.text)
    return answer.text


def _state(address: str, secret: str | None) -> Row:
    """Ask for the run's state. Without the secret, that is only its phase.

    HTTP comes first even with a secret: it tells at once that nobody listens, where a channel keeps dialing.
    """
    try:
        with closing(http.client.HTTPConnection(address, timeout=ANSWER_SECONDS)) as connection:
            connection.request("GET", "/state.json")
            phase = str(json.loads(connection.getresponse().read(_MAX_ANSWER))["phase"])
    except (OSError, ValueError, TypeError, KeyError, http.client.HTTPException) as error:
        raise UsageError(
            f"No coordinator answers at {address} ({shortened(str(error).strip())}). "
            "Use the address that `launch` printed, while it runs."
        ) from error
    return {"phase": phase} if secret is None else json.loads(_ask(address, secret, "status"))


def _describe(state: Row, address: str) -> str:
    if "run" not in state:
        return as_text([[f"the run's phase: {state['phase']}"], [_HOW_TO_SEE_MORE]])
    facts = [state["phase"], *filter(None, (state["mode"], state["call"]))]
    if state["window"]:
        facts += [f"epoch {state['epoch']}", f"step {state['global_step']}", f"window {state['window']}"]
    facts += [f"now in {state['doing']}"] if state["doing"] else []
    facts += [f"{state['joining']} rank(s) starting up"] if state["joining"] else []
    # A rank learns its device from the script, so until then there may only be a number of them.
    hosts = [("host", "ranks", "devices")]
    for host in state["hosts"]:
        devices = host["devices"]
        hosts.append((host["name"], str(len(devices)), ",".join(each for each in devices if each != "auto") or "-"))
    title = [[f"run {state['run']}: {', '.join(facts)}"], [f"live at http://{address}{state['page']}"]]
    title += [[f"waiting for {state['waiting_for']}"]] if state["waiting_for"] else []
    has_figures = (state["call"] and state["ranks"]) or state["lost_hosts"]
    ranks = [text.summary(cast(Figures, state), state["advice"])] if has_figures else []
    return "\n\n".join([as_text(title), as_text(hosts), *ranks])


def status(options: Namespace) -> int:
    address = parsing.host_and_port(options.address)
    secret = secrets.read(options.secret_file) if options.secret_file else secrets.from_environment()
    state = _state(address, secret)
    if secret is None and options.json:
        say(_HOW_TO_SEE_MORE, sys.stderr)
    while True:
        clear = "\x1b[H\x1b[2J" if options.watch and not options.json and sys.stdout.isatty() else ""
        say(clear + (json.dumps(state) if options.json else _describe(state, address)))
        if not options.watch:
            return 0
        time.sleep(WATCH_SECONDS)
        try:
            state = _state(address, secret)
        except UsageError:
            say("The coordinator no longer answers: the run is over.", sys.stderr)
            return 0


def control(options: Namespace) -> int:
    say(harmless(_ask(parsing.host_and_port(options.address), secrets.find(options.secret_file), options.command)))
    return 0
