"""Checks that seeded runs end in the same bits on the working tree as on an earlier revision."""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from rig.processes import ROOT, SECRET, Processes, free_port

RELEASE = "2f2f694"  # 0.2.0
SCRIPT, CACHE = Path(__file__).with_name("train.py"), ROOT / ".guard"


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def train(code):
    """For each run on the package in the folder `code`, a hash of each rank's final parameters and buffers."""
    with tempfile.TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        processes.env |= {"PYTHONPATH": str(code), "FLODL_SECRET": SECRET}
        port, script = free_port(), (SCRIPT, "hosts", folder)
        started = [
            processes.python(SCRIPT, "local", folder),
            processes.cli("launch", "--bind", "127.0.0.1", "--port", port, "--min-ranks", 3, "--devices", 1, *script),
            processes.cli("join", f"127.0.0.1:{port}", "--name", "other", "--devices", 2, *script),
        ]
        for each in started:
            each.succeeds(400)
        runs = {}
        for path in sorted(Path(folder).glob("*.json")):
            result = json.loads(path.read_text())
            assert Path(result["code"]).parents[1] == code, f"{result['code']} ran in place of the package in {code}"
            for name, bits in result["hashes"].items():
                runs.setdefault(name, []).append(bits)
        assert runs, "no run left a result"
        return runs


def reference(revision):
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    script = hashlib.sha256(SCRIPT.read_bytes()).hexdigest()[:12]
    result = CACHE / commit / f"{script}-torch{version('torch')}-lightning{version('lightning')}.json"
    if not result.exists():
        result.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x"], cwd=result.parent, input=git("archive", commit, "lightning_flodl"), check=True)
        result.write_text(json.dumps(train(result.parent)))
    return json.loads(result.read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.guard", description=__doc__)
    parser.add_argument("revision", nargs="?", default=RELEASE, help="default: release 0.2.0")
    revision = parser.parse_args().revision
    before, now = reference(revision), train(ROOT)
    differing = [name for name in before if now.get(name) != before[name]]
    for name, hashes in before.items():
        print(f"DIFFERS {name}: {hashes} became {now.get(name)}" if name in differing else f"same {hashes[0]} {name}")
    print(f"{len(before) - len(differing)} of {len(before)} runs end in the same bits as on {revision}")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
