"""Which files `sync` copies."""

import subprocess

import pytest

from lightning_flodl.cli import sync
from rig.processes import SECRET

KEPT = [".gitignore", "data/small.csv", "inner/code.py", "it's a name.py", "link", "train.py"]


@pytest.mark.parametrize("repository", [False, True])
def test_what_git_ignores_and_every_secret_stay_here(tmp_path, repository):
    files = dict.fromkeys([*KEPT, "data/large.csv", "inner/cache.pyc", "elche/old/.lock", "elche/old/secret"], "")
    files |= {".gitignore": "data/*\r\n!data/small.csv\r\n", "inner/.gitignore": "*.pyc\n.gitignore\n"}
    files |= {".env": f"FLODL_SECRET={SECRET}\n", sync.MANIFEST: ""}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    (tmp_path / "notepad.txt").write_text(SECRET, encoding="utf-16")
    (tmp_path / "link").unlink()
    (tmp_path / "link").symlink_to("train.py")
    for folder in (tmp_path, tmp_path / "inner")[not repository :]:
        subprocess.run(["git", "init", "-q", folder], check=True)
    assert sync.project_files(tmp_path, SECRET) == KEPT
