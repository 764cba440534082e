"""What the pages show, as far as it can be tried without a cohort."""

import random
import re
import runpy
import sys
from itertools import accumulate, pairwise

import hydra
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from lightning_flodl import ElCheStrategy
from lightning_flodl.cli import cluster, main, parsing
from lightning_flodl.core.cohort import exit_codes
from lightning_flodl.rank import kernel_check
from rig.processes import ROOT
from tests.docs.pages import EVERY_PAGE, RECIPES, TUTORIAL, Page


@pytest.fixture
def inside(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    monkeypatch.syspath_prepend(project.folder)
    yield project.folder
    sys.modules.pop("train", None)


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.path.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    broken = [(file, anchor) for file, anchor in page.links if not file.exists()]
    assert not broken
    broken = [(file, anchor) for file, anchor in page.links if anchor and anchor not in Page(file).anchors]
    assert not broken


@pytest.mark.parametrize("page", EVERY_PAGE, ids=lambda page: page.path.name)
def test_each_command_is_understood(page, inside):
    for options in map(main.parse, page.commands):
        if "set" in options:
            parsing.overrides(options.set)


@pytest.mark.parametrize(
    ("page", "installed"), [(TUTORIAL, set()), (RECIPES, {"chemprop"})], ids=["tutorial", "recipes"]
)
def test_each_command_names_a_script_that_is_shown(page, installed, inside):
    scripts = {options.script[0] for options in map(main.parse, page.commands) if "script" in options}
    assert scripts and {script for script in scripts if not (inside / script).is_file()} == installed


@pytest.mark.parametrize("name", ["scripts.md", "guide.md", "method.md", "compatibility.md"])
def test_each_example_of_options_builds_a_strategy(name):
    examples = [block for block in Page(name).blocks("python") if "ElCheStrategy" in block]
    assert examples
    for example in examples:
        exec(example, names := {})
        assert isinstance(names["strategy"], ElCheStrategy)


def test_every_reason_with_an_exit_code_of_its_own_is_explained():
    text = Page("failures.md").text
    assert not [reason for reason in [*exit_codes.ASKED, *exit_codes._OF_MACHINES] if f"`{reason}`" not in text]


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)], ids=["GTX 1080", "V100"])
def test_an_old_card_gets_the_build_that_doctor_names(capability, monkeypatch):
    (line,) = re.findall(r"^pip install torch==.*", RECIPES.text, re.MULTILINE)
    monkeypatch.setattr(torch, "__version__", re.search(r"==([\d.]+)", line)[1])
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert kernel_check._build_to_install(torch.device("cuda")).endswith(line)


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


def test_the_protocol_lists_every_record_that_ranks_exchange():
    sources = "".join(path.read_text() for path in (ROOT / "lightning_flodl").rglob("*.py"))
    section = Page("protocol.md").text.partition("| record |")[2].partition("\n\n")[0]
    listed = re.findall(r"`([A-Z]\w+)`", section)
    assert sorted(listed) == sorted(re.findall(r"^class (\w+)\(Record\)", sources, re.MULTILINE))
