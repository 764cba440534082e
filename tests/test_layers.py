"""The sidecars stay light. The layers themselves are import-linter's contracts, in pyproject.toml."""

import subprocess
import sys

from rig.processes import ROOT

PACKAGE = ROOT / "lightning_flodl"


def test_the_sidecars_and_the_command_line_load_no_torch():
    modules = ["sidecar.main", *(f"cli.{path.stem}" for path in (PACKAGE / "cli").glob("[a-z]*.py"))]
    code = (
        "".join(f"import lightning_flodl.{name}\n" for name in modules) + "import sys; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=60).returncode == 0
