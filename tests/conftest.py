import pytest

pytest.register_assert_rewrite("rig")

from rig.processes import Processes  # noqa: E402


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test is quick unless it uses a fixture that starts processes. The quick ones fill the gaps at the end."""
    for item in items:
        if not {"processes", "cohorts"} & set(getattr(item, "fixturenames", ())):
            item.add_marker("quick")
    items.sort(key=lambda item: item.get_closest_marker("quick") is not None)


@pytest.fixture
def processes(tmp_path):
    """Fails the test if a process that it started, or any descendant, is left at its end."""
    started = Processes(tmp_path)
    started.defer_imports()
    yield started
    started.close()
