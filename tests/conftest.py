import pytest

pytest.register_assert_rewrite("rig")

from rig.processes import Processes  # noqa: E402


@pytest.fixture
def processes(tmp_path):
    """Fails the test if a process that it started, or any descendant, is left at its end."""
    started = Processes(tmp_path)
    yield started
    started.close()
