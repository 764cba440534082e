"""Numbered samples as each streaming library keeps them, and reads them. A sample is `{"cls": number}`."""

import json
import re
from pathlib import Path

from rig.processes import ROOT


def recipe(library, folder="data"):
    """Runs the guide's code."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "streams.md").read_text(), re.DOTALL)
    (code,) = (block for block in blocks if re.search(rf"^(import|from) {library}\b", block, re.MULTILINE))
    exec(code.replace('"data', f'"{folder}'), names := {})
    return names["stream"]


def write(library, folder, samples, shards):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    parts = [range(samples * shard // shards, samples * (shard + 1) // shards) for shard in range(shards)]
    if library == "datasets":
        for shard, part in enumerate(parts):
            (folder / f"{shard:03}.jsonl").write_text("".join(json.dumps({"cls": each}) + "\n" for each in part))
    elif library == "webdataset":
        import webdataset

        for shard, part in enumerate(parts):
            with webdataset.TarWriter(str(folder / f"{shard:03}.tar")) as writer:
                for each in part:
                    writer.write({"__key__": str(each), "cls": each})
    else:
        from litdata.streaming import Cache

        cache = Cache(str(folder), chunk_size=samples // shards)
        for each in range(samples):
            cache[each] = {"cls": each}
        cache.done()
        cache.merge()
