"""An agent's two connections to the coordinator: control on one, so that it never queues behind tensors."""

import time
from collections.abc import Callable
from typing import TypeVar

import zmq

from ..core.errors import UsageError
from ..core.protocol.messages import Admitted, DataHello, Hello, Struct
from ..wire.endpoint import Closed, Context, Endpoint, Opened

_S = TypeVar("_S", bound=Struct)


def expect(kind: type[_S], endpoint: Endpoint, address: str, deadline: float, given_up: Callable[[], bool]) -> _S:
    """The next event of a dialing endpoint. A refusal, a closed link or the deadline is a UsageError."""
    place = address.removeprefix("tcp://")
    while time.monotonic() < deadline and not given_up():
        event = endpoint.next_event(0.1)
        if isinstance(event, kind):
            return event
        if isinstance(event, Closed):
            fix = " Use the secret file that `launch` names, or the same FLODL_SECRET." * ("secret" in event.cause)
            raise UsageError(f"Cannot join the coordinator at {place}: {event.cause}.{fix}")
        if event is not None:
            raise UsageError(f"The coordinator at {place} sent {type(event).__name__} in place of {kind.__name__}.")
    raise UsageError(
        f"The coordinator at {place} did not answer. Check that `flodl-lightning launch` runs there, "
        "and that no firewall closes the port."
    )


def dial(context: Context, address: str, secret: str, deadline: float, given_up: Callable[[], bool]) -> Endpoint:
    endpoint = Endpoint(context, secret)
    try:
        endpoint.dial(address)
    except zmq.ZMQError as error:
        raise UsageError(f"{address} is not an address ({error}). Write it as HOST:PORT.") from error
    expect(Opened, endpoint, address, deadline, given_up)
    return endpoint


def connect(
    context: Context, address: str, secret: str, hello: Hello, timeout: float, given_up: Callable[[], bool]
) -> tuple[Endpoint, Endpoint, Admitted]:
    deadline = time.monotonic() + timeout
    control, data = (dial(context, address, secret, deadline, given_up) for _ in range(2))
    control.send(hello)
    admitted = expect(Admitted, control, address, deadline, given_up)
    data.send(DataHello(admitted.host))
    expect(DataHello, data, address, deadline, given_up)
    return control, data, admitted
