"""The API reference is what the docstrings and the command table give."""

import runpy

from rig.processes import ROOT


def test_the_page_is_current():
    made = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert made["PAGE"].read_text() == made["page"](), "Run `python docs/make_api.py`."
