"""An agent's two connections to the coordinator: control on one, so that it never queues behind tensors."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import zmq

from ..core.errors import UsageError
from ..core.protocol.messages import Admitted, DataHello, Hello
from ..wire.endpoint import Closed, Endpoint, Opened


def expect(endpoint: Endpoint, address: str, deadline: float, given_up: Callable[[], bool] = bool) -> Any:
    """The next event of a dialing endpoint. A refusal, a closed link or the deadline is a UsageError."""
    place = address.removeprefix("tcp://")
    while time.monotonic() < deadline and not given_up():
        event = endpoint.next_event(0.1)
        if isinstance(event, Closed):
            fix = " Use the secret file that `launch` names, or the same FLODL_SECRET." * ("secret" in event.cause)
            raise UsageError(f"Cannot join the coordinator at {place}: {event.cause}.{fix}")
        if event is not None:
            return event
    raise UsageError(
        f"The coordinator at {place} did not answer. Check that `flodl-lightning launch` runs there, "
        "and that no firewall closes the port."
    )


def dial(context: zmq.Context, address: str, secret: str, deadline: float, given_up: Callable[[], bool]) -> Endpoint:
    endpoint = Endpoint(context, secret)
    try:
        endpoint.dial(address)
    except zmq.ZMQError as error:
        raise UsageError(f"{address} is not an address ({error}). Write it as HOST:PORT.") from error
    assert isinstance(expect(endpoint, address, deadline, given_up), Opened)
    return endpoint


def connect(
    context: zmq.Context, address: str, secret: str, hello: Hello, timeout: float, given_up: Callable[[], bool]
) -> tuple[Endpoint, Endpoint, Admitted]:
    deadline = time.monotonic() + timeout
    control, data = (dial(context, address, secret, deadline, given_up) for _ in range(2))
    control.send(hello)
    admitted = expect(control, address, deadline, given_up)
    data.send(DataHello(admitted.host))
    expect(data, address, deadline, given_up)
    return control, data, admitted
