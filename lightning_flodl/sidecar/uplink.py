"""Opens an agent's two lines to the coordinator. Control has its own, so that it never queues behind tensors."""

import time
from collections.abc import Callable
from typing import TypeVar

import zmq

from ..core.errors import UsageError
from ..core.options import Resilience
from ..core.protocol.messages import Admitted, DataHello, Hello, Struct
from ..wire.endpoint import Closed, Context, Opened, poll
from ..wire.line import Dialer

_S = TypeVar("_S", bound=Struct)


class Unanswered(UsageError):
    """The coordinator did not answer, or closed the connection. Another try may do better."""


class Refused(UsageError):
    """The coordinator refused this host, for its secret or its release."""


def expect(
    kind: type[_S],
    dialer: Dialer,
    address: str,
    deadline: float,
    given_up: Callable[[], bool],
    now: Callable[[], float] = time.monotonic,
) -> _S:
    """A line's next event. A refusal, a closed link or the deadline is a UsageError."""
    place = address.removeprefix("tcp://")
    while time.monotonic() < deadline and not given_up():
        dialer.tick(now(), Resilience().heartbeat_timeout)
        event = next(dialer.events(now()), None)
        if isinstance(event, kind):
            return event
        if isinstance(event, Closed):
            fix = " Use the secret file that `launch` names, or the same FLODL_SECRET." * ("secret" in event.cause)
            kind_of_error = Unanswered if "closed" in event.cause else Refused
            raise kind_of_error(f"Cannot join the coordinator at {place}: {event.cause}.{fix}")
        if event is not None:
            raise UsageError(f"The coordinator at {place} sent {type(event).__name__} in place of {kind.__name__}.")
        poll([dialer.endpoint], (), 0.1)
    raise Unanswered(
        f"The coordinator at {place} did not answer. Check that `flodl-lightning launch` runs there, "
        "and that no firewall closes the port."
    )


def dial(
    context: Context,
    address: str,
    secret: str,
    deadline: float,
    given_up: Callable[[], bool],
    now: Callable[[], float] = time.monotonic,
) -> Dialer:
    try:
        dialer = Dialer(context, secret, address, now())
    except zmq.ZMQError as error:
        raise UsageError(f"{address} is not an address ({error}). Write it as HOST:PORT.") from error
    expect(Opened, dialer, address, deadline, given_up, now)
    return dialer


def connect(
    context: Context,
    address: str,
    secret: str,
    hello: Callable[[], Hello],
    timeout: float,
    given_up: Callable[[], bool],
    now: Callable[[], float] = time.monotonic,
) -> tuple[Dialer, Dialer, Admitted]:
    """Returns the control line, the data line and the coordinator's admission.

    `hello` is called once the coordinator has proved the secret.
    """
    limits = (time.monotonic() + timeout, given_up, now)
    control, data = (dial(context, address, secret, *limits) for _ in range(2))
    control.send(hello())
    admitted = expect(Admitted, control, address, *limits)
    data.send(DataHello(admitted.host))
    expect(DataHello, data, address, *limits)
    return control, data, admitted
