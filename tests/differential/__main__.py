"""Runs random small projects under DDP and under El Che, and prints each difference with its seed."""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.differential.compare import compare


def seeds(text):
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("seeds", nargs="+", type=seeds, help="such as 7 or 0-99")
    parser.add_argument("--folder", type=Path, help="keeps the records; remove its elche/ to run only our side again")
    options = parser.parse_args()
    chosen, differing, refused = sorted(set().union(*options.seeds)), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        for project, ddp, found in compare(chosen, (options.folder or Path(scratch)).absolute()):
            differing, refused = differing + bool(found), refused + bool(ddp[0]["error"])
            if found:
                print(project, *found, sep="\n  ", flush=True)
    print(f"{differing} of {len(chosen)} projects differ from DDP, which itself refuses {refused}")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
