"""What the tutorial and the recipes show, as far as it can be tried without a cohort."""

import random
import runpy
import sys
from itertools import accumulate, pairwise

import hydra
import pytest
from lightning.pytorch.cli import LightningCLI

from lightning_flodl import ElCheStrategy
from lightning_flodl.cli import cluster, main
from tests.docs.pages import RECIPES, TUTORIAL, Page


@pytest.fixture
def inside(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    yield project.folder
    sys.modules.pop("train", None)


@pytest.mark.parametrize("page", [TUTORIAL, RECIPES], ids=["tutorial", "recipes"])
def test_each_command_is_understood_and_names_a_script_that_is_shown(page, inside):
    scripts = {options.script[0] for options in map(main.parse, page.commands) if "script" in options}
    assert scripts and all((inside / script).is_file() for script in scripts)


def test_the_cluster_file(inside):
    (host,) = cluster.read(inside / "cluster.yaml").hosts
    assert (host.address, host.directory, host.sync, host.tunnel) == ("rented", "~/project", True, True)


def test_hydras_config(inside):
    words = RECIPES.command("with_hydra.py")
    with hydra.initialize_config_dir(str(inside), version_base="1.3"):
        config = hydra.compose("conf", words[words.index("with_hydra.py") + 1 :])
    strategy = hydra.utils.instantiate(config.trainer).strategy
    assert (type(strategy), strategy.mode, strategy.settings.pacing.max_window) == (ElCheStrategy, "cpu_async", 200)
    assert hydra.utils.instantiate(config.model).hparams.lr == 0.001


def test_lightning_clis_config(inside, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["with_cli.py", "--config", "cli.yaml", "--seed_everything", "false"])
    strategy = LightningCLI(runpy.run_path("train.py")["Sorter"], run=False).trainer.strategy
    assert (type(strategy), strategy.mode, strategy.settings.pacing.max_window) == (ElCheStrategy, "cpu_async", 200)


def test_one_large_file_gives_each_line_once(inside):
    """Lines end before, at and after a source's edge, one spans a whole source, and the last has no newline."""
    part, draw = 2**20, random.Random(0)
    ends = [part - 1, part, part + 1, 2 * part + 1, 4 * part + 7, 5 * part]
    ends += [5 * part + end for end in accumulate(draw.randint(1, 9000) for _ in range(400))]
    lines = [chr(0x21 + n % 90) * (end - start - 1) + "\n" for n, (start, end) in enumerate(pairwise([0, *ends]))]
    lines.append("é" * part)
    (inside / "corpus.txt").write_text("".join(lines), encoding="utf-8")
    stream = runpy.run_path("lines.py")["stream"]
    assert len(stream.sources) == 9 and sorted(stream) == sorted(lines)


def test_the_first_example_of_streams(inside):
    (inside / "data").mkdir()
    for file in range(3):
        (inside / "data" / f"{file}.txt").write_text("".join(f"{file * 50 + line}\n" for line in range(50)))
    exec(Page("streams.md").blocks("python")[0], names := {})
    assert sorted(int(line) for batch in names["loader"] for line in batch) == list(range(150))
