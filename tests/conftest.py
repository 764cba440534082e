import pytest

pytest.register_assert_rewrite("rig")

from rig.processes import Processes  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is quick unless it uses a fixture that starts processes."""
    for item in items:
        if not {"processes", "cohorts"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("quick")


@pytest.fixture
def processes(tmp_path):
    """Fails the test if a process that it started, or any descendant, is left at its end."""
    started = Processes(tmp_path)
    yield started
    started.close()
