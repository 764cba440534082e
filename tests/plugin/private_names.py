"""Reads from source code which private names the plugin uses, and which ones a library defines.

Only a library's own files count, so a class that it imports from elsewhere vouches for nothing.
"""

import ast
import functools
import importlib
import importlib.util
import re
from pathlib import Path

from rig.processes import ROOT

PLUGIN = ROOT / "lightning_flodl" / "plugin"
FABRIC = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# As `Flavor.get` takes it.
PATH_IN_TREE = re.compile(r"([a-z_.]*):([A-Za-z_]\w*)")
# A function, a class, or an assignment to a variable or an attribute. A mere mention of a name is none of these.
DEFINITION = re.compile(r"^ *(?:(?:async def|def|class) (_\w+)|([\w., ]+)(?:: [^=\n]+)? = )", re.MULTILINE)


def parse(folder):
    return [ast.parse(path.read_text()) for path in sorted(folder.rglob("*.py"))]


def strings_in(module):
    """The whole strings. A piece of an f-string, such as the end of f"on_{stage}_start", names nothing."""
    pieces = set()
    for node in ast.walk(module):
        if isinstance(node, ast.JoinedStr):
            pieces.update(node.values)
        elif isinstance(getattr(node, "elt", None), ast.JoinedStr):  # A comprehension that puts strings together.
            pieces.update(piece for loop in node.generators for piece in ast.walk(loop))
    constants = [node for node in ast.walk(module) if isinstance(node, ast.Constant) and node not in pieces]
    return {node.value for node in constants if isinstance(node.value, str)}


def used_in(module):
    """The private names that a module reads, writes, imports, overrides or spells out in a string."""
    names = {text.rpartition(":")[2] for text in strings_in(module)}
    for node in ast.walk(module):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.alias | ast.FunctionDef):
            names.add(node.name)
    return {name for name in names if PRIVATE.fullmatch(name)}


def defined_in(source):
    targets = [each for function, assigned in DEFINITION.findall(source) for each in (function or assigned).split(",")]
    return set(filter(PRIVATE.fullmatch, (each.strip().rpartition(".")[2] for each in targets)))


@functools.cache
def defined_by(package):
    origin = Path(importlib.util.find_spec(package).origin)
    files = origin.parent.rglob("*.py") if origin.name == "__init__.py" else [origin]
    return {name for file in files for name in defined_in(file.read_text())}


def look_up(tree, path):
    module, name = PATH_IN_TREE.fullmatch(path).groups()
    return getattr(importlib.import_module(f"{tree}.{module}".rstrip(".")), name)


def stock_classes(tree):
    """What each name in `plugin/lightning/types.py` stands for in a class tree."""
    classes = {}
    for node in ast.walk(ast.parse((PLUGIN / "lightning" / "types.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning.pytorch"):
            module = importlib.import_module(node.module.replace("lightning.pytorch", tree))
            classes |= {alias.asname or alias.name: getattr(module, alias.name) for alias in node.names}
    return classes | {"Trainer": classes["StockTrainer"]}


def subclasses_in(module, classes):
    """Each class in a module that derives from some of these `classes`, with those. It may do so through another."""
    stocks = {}
    for node in (node for node in module.body if isinstance(node, ast.ClassDef)):
        bases = [ast.unparse(base) for base in node.bases]
        own = [classes[base.removeprefix("pl.")] for base in bases if base.startswith("pl.")]
        stocks[node.name] = own or [each for base in bases for each in stocks.get(base, ())]
        if stocks[node.name]:
            yield node, stocks[node.name]


def overriding_nothing(mixin, stock):
    """The methods and properties of a mixin that the stock class lacks. Lightning would never call those."""
    members = [node.name for node in mixin.body if isinstance(node, ast.FunctionDef)]
    return [f"{mixin.name}.{name}" for name in members if not hasattr(stock, name)]
