"""Imports point downward, and the sidecars stay light."""

import ast
import subprocess
import sys

from rig.processes import ROOT

PACKAGE = ROOT / "lightning_flodl"
MAY_IMPORT = {
    "core": set(),
    "wire": {"core"},
    "views": {"core"},
    "sidecar": {"core", "wire", "views"},
    "rank": {"core", "wire", "torch"},
    "plugin": {"core", "wire", "views", "sidecar", "rank", "torch", "lightning", "pytorch_lightning"},
    "cli": {"core", "wire", "views", "sidecar"},
}
IO = {"zmq", "socket", "time", "subprocess", "threading", "pathlib", "numpy"}


def imports(path):
    parts = path.relative_to(PACKAGE).parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, len(parts)):
            yield (node.module or "").partition(".")[0]


def test_imports_point_downward():
    watched = {*MAY_IMPORT, "torch", "lightning", "pytorch_lightning"}
    for layer, allowed in MAY_IMPORT.items():
        for path in (PACKAGE / layer).rglob("*.py"):
            assert set(imports(path)) & (watched | (IO if layer == "core" else set())) <= allowed, path


def test_the_sidecars_and_the_command_line_load_no_torch():
    modules = ["sidecar.main", *(f"cli.{path.stem}" for path in (PACKAGE / "cli").glob("[a-z]*.py"))]
    code = (
        "".join(f"import lightning_flodl.{name}\n" for name in modules) + "import sys; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=60).returncode == 0
