"""A private name that Lightning has dropped is reported at start-up."""

import importlib
import sys

import pytest

from lightning_flodl.plugin.lightning import private_names
from lightning_flodl.plugin.lightning.flavor import IMPORTS

check = private_names.check.__wrapped__


def test_names_are_found_however_the_code_uses_them():
    source = """
from somewhere import _imported
class Mixin:
    def _overridden(self):
        self._written = [each._read for each in getattr(self, "_by_string")]
        return flavor.get("loops.utilities:_by_path"), [getattr(self, name) for name in ("_one", "_other")]
"""
    expected = {"_imported", "_overridden", "_written", "_read", "_by_string", "_by_path", "_one", "_other"}
    assert expected <= set(private_names.names_in(compile(source, "", "exec")))


@pytest.mark.parametrize("package", IMPORTS)
def test_the_installed_lightning_has_every_name(package):
    importlib.import_module(package)
    assert len(private_names.used()) > 30 and private_names.used() <= set(private_names.known(package))


def test_a_name_that_lightning_has_dropped_is_reported(monkeypatch):
    importlib.import_module("lightning.pytorch")
    module = sys.modules["lightning.pytorch.strategies.launchers.subprocess_script"]
    dropped = module._basic_subprocess_cmd.__name__
    check("lightning.pytorch")
    for name, module in list(sys.modules.items()):
        if name.startswith(("lightning.", "lightning_fabric")) and dropped in vars(module):
            monkeypatch.delattr(module, dropped)
            for kind in [each for each in vars(module).values() if "Launcher" in getattr(each, "__name__", "")]:
                if "_call_children_scripts" in vars(kind):
                    monkeypatch.delattr(kind, "_call_children_scripts")
    with pytest.raises(RuntimeError, match=f"have no {dropped}, which ElCheStrategy needs. Install"):
        check("lightning.pytorch")


def test_a_name_that_our_code_newly_uses_is_checked_with_no_list_to_edit(monkeypatch, tmp_path):
    importlib.import_module("lightning.pytorch")
    (tmp_path / "new.py").write_text("def f(loop):\n    return loop._results, loop._never_was, loop.public\n")
    monkeypatch.setattr(private_names, "__file__", str(tmp_path / "private_names.py"))
    with pytest.raises(RuntimeError, match="have no _never_was, which"):
        check("lightning.pytorch")
