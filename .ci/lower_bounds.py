"""Prints each dependency in pyproject.toml, pinned to its lower bound."""

from pathlib import Path

import tomli
from packaging.requirements import Requirement

project = tomli.loads(Path("pyproject.toml").read_text())["project"]
for requirement in map(Requirement, project["dependencies"]):
    bounds = [each.version for each in requirement.specifier if each.operator == ">="]
    if len(bounds) != 1:
        raise SystemExit(f"Give {requirement} one lower bound in pyproject.toml, with >=.")
    print(f"{requirement.name}=={bounds[0]}")
    if requirement.name == "lightning":  # It brings the other class tree with it, in any release.
        print(f"pytorch-lightning=={bounds[0]}")
