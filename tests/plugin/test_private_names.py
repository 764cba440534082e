"""The installed Lightning has every private name that the plugin uses, and every method that a mixin overrides."""

import ast
import inspect
from pathlib import Path

import pytest
from torch.nn import SyncBatchNorm
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import Sampler
from torch.utils.data._utils import signal_handling

from lightning_flodl.engine.loaders import dataloaders
from lightning_flodl.plugin.patches.script.own_schedulers import _Counted
from lightning_flodl.plugin.patches.script.step_calls import MaySynchronize
from lightning_flodl.plugin.patches.script.watch import _LookedAt
from lightning_flodl.plugin.patches.trainer import callbacks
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
    modules = [*private_names.parse(PLUGIN / "lightning"), *private_names.parse(PLUGIN / "patches" / "trainer")]
    modules.append(ast.parse(Path(dataloaders.__file__).read_text()))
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
    # A subclass's bases say what it is for. These are also for a class that their bases do not name.
    also_for = {
        "Driven": classes["PredictionLoop"],
        "LoadsAsLightning": classes["PredictionLoop"],
        "KeepsOutputs": classes["AutomaticOptimization"],
    }
    modules = private_names.parse(PLUGIN / "patches" / "trainer")
    found = [each for module in modules for each in private_names.subclasses_in(module, classes)]
    assert {"FitLoop", "ManualOptimization", "LoaderSource", "KeepsItsTuning"} <= {mixin.name for mixin, _ in found}
    for mixin, stocks in found:
        for stock in (*stocks, also_for.get(mixin.name, stocks[0])):
            # Lightning sets that one in its constructor.
            assert not set(private_names.overriding_nothing(mixin, stock)) - {"Driven.inference_mode"}
    for loop in ("EvaluationLoop", "PredictionLoop"):
        assert "inference_mode" in inspect.signature(classes[loop]).parameters


def test_the_mixins_for_torchs_classes_override_what_those_have():
    for mixin, stock in ((_Counted, LRScheduler), (MaySynchronize, SyncBatchNorm), (_LookedAt, Sampler)):
        methods = [name for name, each in vars(mixin).items() if inspect.isfunction(each)]
        assert methods and all(hasattr(stock, name) for name in methods)


def test_objects_that_are_not_ours_are_changed_in_few_places():
    """CONTRIBUTING.md lists them, with the reasons."""
    package = PLUGIN.parent
    places = [
        str(path.relative_to(package))
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func).rpartition(".")[2] in ("patch", "mix_in")
    ]
    of_torch = {"rank/world.py", "rank/torch_internals.py", "engine/loaders/dataloaders.py", "engine/probe/halves.py"}
    assert {place for place in places if not place.startswith("plugin/patches/")} == of_torch


@each_tree
def test_the_methods_that_are_wrapped_by_name_exist(tree):
    wrapped = {f"callbacks:{kind}": names for kind, names in callbacks.STOCK.items()}
    wrapped |= {f"loops:{loop}": ["setup_data"] for loop in ("_FitLoop", "_EvaluationLoop", "_PredictionLoop")}
    wrapped["trainer.connectors.data_connector:_DataLoaderSource"] = ["dataloader"]
    for path, names in wrapped.items():
        assert not [name for name in names if not hasattr(private_names.look_up(tree, path), name)], path


def test_a_mixin_that_overrides_nothing_is_found():
    source = """
class Stale(pl.List):
    def append(self): ...
    @property
    def renamed(self): ...
"""
    ((mixin, _),) = private_names.subclasses_in(ast.parse(source), {"List": list})
    assert private_names.overriding_nothing(mixin, list) == ["Stale.renamed"]
