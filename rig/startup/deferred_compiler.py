"""Puts off the import of torch's compiler until something uses it. That import is a third of a rank's start.

Lightning and torch's optimizers import the compiler only to mark functions as not to be compiled, and to ask whether a
model is compiled. Until more of it is asked for, nothing can have been compiled, so those names have plain answers.
The marks are lost, though: a test that compiles a model must run without this, as the compatibility cases do.
"""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import deferred_modules
from wrapt import register_post_import_hook

COMPILER = "torch._dynamo"


class _StandIn(ModuleType):
    __path__ = ()
    # `init_process_group` has it forget its rules.
    trace_rules = SimpleNamespace(clear_lru_cache=lambda: None)

    class OptimizedModule:
        """No model is an instance of this."""

    def disable(self, function=None, *_, **__):
        return self.disable if function is None else function

    def graph_break(self):
        pass

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_real(COMPILER), name)


class _SubmoduleImporter:
    """An import of one of the compiler's parts brings in the real compiler first."""

    def find_spec(self, name, path, target=None):
        if not (name.startswith(f"{COMPILER}.") and _is_deferred()):
            return None
        _real(name)
        return deferred_modules.AlreadyImported.spec(name)


def _is_deferred():
    return isinstance(sys.modules.get(COMPILER), _StandIn)


def _real(name):
    if _is_deferred():
        del sys.modules[COMPILER], sys.modules["torch"]._dynamo
        deferred_modules.load_all()
    return importlib.import_module(name)


def install():
    sys.modules[COMPILER] = _StandIn(COMPILER)
    sys.meta_path.insert(0, _SubmoduleImporter())
    register_post_import_hook(lambda torch: setattr(torch, "_dynamo", sys.modules[COMPILER]), "torch")
