"""Runs the cases of `cases.py` on two real ranks."""

from contextlib import closing

import pytest

from rig.processes import Processes
from tests.loop.cases import CASES, DEVICE

NAMES = sorted(CASES, key=lambda name: "trainer" not in name)
pytestmark = [pytest.mark.xdist_group("loop"), *[pytest.mark.gpu] * (DEVICE != "cpu")]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    selected = {item.callspec.params["name"] for item in request.session.items if item.module is request.module}
    folder = tmp_path_factory.mktemp("loop")
    with closing(Processes(folder)) as processes:
        started = processes.python("-m", "tests.loop.cases", *(name for name in NAMES if name in selected))
        started.wait(500)
    return folder, started.output


@pytest.mark.parametrize("name", NAMES)
def test_case(outcomes, name):
    folder, output = outcomes
    files = [folder / f"{name}.{rank}" for rank in range(2)]
    assert all(file.exists() for file in files), output[-6000:]
    errors = [file.read_text() for file in files]
    assert not any(errors), "\n".join(errors)
