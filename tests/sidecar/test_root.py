"""Which average the root can put into a recovery file."""

import os

import numpy as np

from lightning_flodl.core.averaging.layout import TensorSpec, lay_out
from lightning_flodl.core.cohort.commands import Committed, OpenRoot
from lightning_flodl.core.options import OuterRule
from lightning_flodl.core.protocol.messages import Chunk, Commit, Reduce
from lightning_flodl.sidecar.average import Average
from lightning_flodl.sidecar.root import Root

LAYOUT, WIDER = (lay_out([TensorSpec("w", "trained", "float32", (size,), 4)], momentum=False) for size in (16, 32))


def reduce(number):
    return Reduce(round=number, weights={}, rule=OuterRule(), hosts=2)


def stage(root, number, steps, layout=LAYOUT):
    root.open(OpenRoot(reduce(number), layout, (0, 1)))
    for host, step in enumerate(steps):
        root.chunk(host, Chunk(number, 0, np.full(layout.nbytes // 4, step, np.float32).tobytes()))


def commit(root, number):
    root.commit(Committed(Commit(round=number), LAYOUT, {"round": number}))


def recovered(root):
    last = root.last_average()
    return last and (last[1]["round"], last[2][:4].view(np.float32)[0])


def test_only_a_committed_round_is_recovered():
    root = Root(lambda host, chunk: None)
    stage(root, 1, [1, 2])
    assert recovered(root) is None
    commit(root, 1)
    stage(root, 2, [10, 20])
    assert recovered(root) == (1, -3)
    stage(root, 3, [0, 0], WIDER)
    assert recovered(root) == (1, -3)


def test_a_late_chunk_of_an_abandoned_round_is_not_added():
    answered = []
    root = Root(lambda host, chunk: answered.append((host, chunk.round)))
    stage(root, 1, [10])
    stage(root, 2, [1])
    root.chunk(1, Chunk(1, 0, np.full(16, 20, np.float32).tobytes()))
    assert not answered
    root.chunk(1, Chunk(2, 0, b""))
    commit(root, 2)
    assert answered == [(0, 2), (1, 2)] and recovered(root) == (2, -1)


def test_a_relay_that_died_before_the_commit_leaves_the_round_before():
    root, relays = Root(lambda host, chunk: None), Average(LAYOUT)
    for number in (1, 2):
        relays.open(reduce(number))
        relays.staged.bytes[:4].view(np.float32)[0] = 10 * number
        root.borrow(os.dup(relays.staged.fd), relays.staged.handle)
        commit(root, number)
        if number == 1:
            relays.commit(number)
    del relays
    assert recovered(root) == (1, 10)
