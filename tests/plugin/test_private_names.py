"""The installed Lightning has every private name that the plugin uses, and every method that a mixin overrides."""

import ast
from pathlib import Path

import pytest
import torch
from torch.utils.data._utils import signal_handling

from lightning_flodl.engine.loaders import dataloaders
from lightning_flodl.plugin.lightning import callbacks
from tests.plugin import private_names
from tests.plugin.private_names import FABRIC, PLUGIN

OTHER_LIBRARIES = ["torch.utils.data", "torch.utils._pytree", "torchmetrics.metric"]
each_tree = pytest.mark.parametrize("tree", FABRIC)


def test_names_are_found_however_the_code_uses_them():
    source = """
from somewhere import _imported
class Mixin:
    def _overridden(self):
        "Says _nothing."
        self._written = [each._read for each in getattr(self, "_by_string")]
        return flavor.get("loops.utilities:_by_path"), ("_one", "_other"), f"on_{stage}_start", self.public
HOOKS = [f"on_train{part}" for part in ("", "_piece")]
"""
    expected = {"_imported", "_overridden", "_written", "_read", "_by_string", "_by_path", "_one", "_other"}
    assert private_names.used_in(ast.parse(source)) == expected


def test_only_a_definition_vouches_for_a_name():
    source = """
from packaging.version import _imported
_constant, public = 1, 2
class _Kind:
    def _method(self):
        self._typed: int = self._read + getattr(self, "_spelled")
        self.trainer._set = other._called(_keyword=1) == 2
        # self._commented = 1
"""
    assert private_names.defined_in(source) == {"_constant", "_Kind", "_method", "_typed", "_set"}


@each_tree
def test_the_libraries_define_every_private_name(tree):
    modules = [*private_names.parse(PLUGIN / "lightning"), ast.parse(Path(dataloaders.__file__).read_text())]
    used = {name for module in modules for name in private_names.used_in(module)}
    assert {"_results", "_basic_subprocess_cmd", "_sync_dist"} <= used
    defined = [private_names.defined_by(package) for package in (tree, FABRIC[tree], *OTHER_LIBRARIES)]
    # That module takes its functions from torch's compiled part.
    assert not used.difference(*defined, vars(signal_handling))


@each_tree
def test_every_path_into_a_tree_leads_to_something(tree):
    strings = {text for module in private_names.parse(PLUGIN) for text in private_names.strings_in(module)}
    paths = set(filter(private_names.PATH_IN_TREE.fullmatch, strings))
    assert "utilities.exceptions:_TunerExitException" in paths
    for path in paths:
        assert private_names.look_up(tree, path) is not None


@each_tree
def test_every_mixin_overrides_what_the_stock_class_has(tree):
    classes = private_names.stock_classes(tree)
    # A mixin's bases say what it is for. These are also for a class that their bases do not name.
    also_for = {
        "Driven": classes["PredictionLoop"],
        "KeepsOutputs": classes["AutomaticOptimization"],
        "KeepsItsTuning": private_names.look_up(tree, "callbacks:BaseFinetuning"),
        "TellsItsHook": private_names.look_up(tree, "trainer.connectors.data_connector:_DataLoaderSource"),
        "_Counted": torch.optim.lr_scheduler.LRScheduler,
        "MaySynchronize": torch.nn.SyncBatchNorm,
        "_LookedAt": torch.utils.data.Sampler,
    }
    mixins = [mixin for module in private_names.parse(PLUGIN) for mixin in private_names.mixins_in(module)]
    assert "DrivenFit" in {mixin.name for mixin in mixins}
    for mixin in mixins:
        bases = [ast.unparse(base).rpartition(".")[2] for base in mixin.bases]
        stocks = [classes[base] for base in bases if base in classes]
        if mixin.name in also_for:
            stocks.append(also_for[mixin.name])
        assert stocks, f"give {mixin.name} the class that it is for as a base, from plugin/lightning/types.py"
        for stock in stocks:
            assert not private_names.overriding_nothing(mixin, stock)


@each_tree
def test_the_methods_that_are_wrapped_by_name_exist(tree):
    wrapped = {f"callbacks:{kind}": names for kind, names in callbacks.STOCK.items()}
    wrapped |= {f"loops:{loop}": ["setup_data"] for loop in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop")}
    wrapped["trainer.connectors.data_connector:_DataLoaderSource"] = ["dataloader"]
    for path, names in wrapped.items():
        assert not [name for name in names if not hasattr(private_names.look_up(tree, path), name)], path


def test_a_mixin_that_overrides_nothing_is_found():
    source = """
overrides.mix_in(owner, Stale)
class Stale:
    def append(self): ...
    @property
    def renamed(self): ...
"""
    (mixin,) = private_names.mixins_in(ast.parse(source))
    assert private_names.overriding_nothing(mixin, list) == ["Stale.renamed"]
