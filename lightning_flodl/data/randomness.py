"""Seeds, saves and restores the global random generators of Python, numpy and torch.

Under DDP those of seeded ranks stay alike, and here they drift apart.
"""

import json
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_States = tuple[Any, Any, torch.Tensor]


def _states() -> _States:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def _set(states: _States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def put_back() -> Iterator[None]:
    states = _states()
    try:
        yield
    finally:
        _set(states)


@contextmanager
def forked_rng(*entropy: int) -> Iterator[Callable[[], None]]:
    """Gives the block the same random numbers on every rank, and puts the generators back afterwards.

    It yields a function that starts those numbers again, at little cost.
    """
    seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])

    def start() -> None:
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)

    with put_back():
        start()
        yield start


def rng_states() -> str:
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state().numpy().tobytes().hex()
    return json.dumps(states, default=np.ndarray.tolist)


@contextmanager
def borrowed_rng(states: str) -> Iterator[None]:
    """Draw from these `rng_states`. If they are this rank's own, its generators move on."""
    if states == rng_states():
        yield
        return
    (version, words, gauss), numpy_state, torch_state = json.loads(states)
    with put_back():
        random.setstate((version, tuple(words), gauss))
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(torch_state), dtype=torch.uint8))
        yield


class OwnGenerators:
    """Keeps separate random states for code that runs now and then, so that nothing in between changes its numbers."""

    def __init__(self, *entropy: int) -> None:
        with forked_rng(*entropy):
            self._states = _states()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with put_back():
            _set(self._states)
            yield
            self._states = _states()
