import json

import pytest

from tests.docs.pages import RECIPES, TUTORIAL


class Project:
    """A folder with the files of the tutorial and of the recipes."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        for page in (TUTORIAL, RECIPES):
            page.write(folder)

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert text.count(old) == 1, f"{name} no longer has {old!r} once"
        (self.folder / name).write_text(text.replace(old, new))

    def windows(self):
        """Those of all its runs so far, less a line that is being written."""
        files = sorted(self.folder.rglob("windows.jsonl"))
        return [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]

    def trains(self, started, ranks):
        """Waits for a further window in which that many ranks have stepped."""
        seen = len(self.windows())

        def stepped():
            return [each for each in self.windows()[seen:] if len(each["steps"]) == ranks and all(each["steps"])]

        return started.until(stepped, f"a window of {ranks} rank(s)")[0]


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")
