"""Puts off the import of large modules that torch always imports, and that training does not use.

All of them are imported as soon as something uses one, or imports a further part of torch, which may need them.
The lists follow the inner workings of the CPU build of one release of torch, so any other is imported whole.
"""

import gc
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from wrapt import register_post_import_hook

RELEASE = "2.13"
FLEX_ATTENTION = "torch._higher_order_ops.flex_attention"
# In torch's own order. Each has the names that are imported from it at the start, which get stand-ins.
DEFERRED = {
    "torch.distributions": (),
    "torch.quantization": (),
    "torch.masked": (),
    "torch.export": (),
    "torch.func": ("vmap",),
    "torch._higher_order_ops": ("cond", "while_loop"),
    FLEX_ATTENTION: ("flex_attention", "flex_attention_backward"),
    "torch._higher_order_ops.invoke_subgraph": ("NestedCompileRegionOptions",),
    "torch.distributed._meta_registrations": (),
    "torch._meta_registrations": (),
}
# The further parts of torch that Lightning and a plain fit import, and that need none of those.
INDEPENDENT = (
    *("torch._custom_op", "torch._dispatch", "torch._library.fake_profile", "torch._subclasses"),
    *("torch.nn.utils.prune", "torch.profiler._cupti_monitor", "torch.utils._device", "torch.utils._mode_utils"),
    *("torch.utils._stats", "torch.utils.flop_counter", "torch.utils.module_tracker", "torch.utils.serialization"),
    "torch.utils.tensorboard",
)


class _Deferred(ModuleType):
    def __getattr__(self, name):
        # Code that looks through all modules asks for such names, and so does Python during an import.
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        load_all()
        _load(self.__name__)
        return getattr(self, name)


def _stand_in(module, name):
    """A call of it imports the module, and calls what it stands for. It is a class, so that annotations accept it."""
    if module.__name__ == FLEX_ATTENTION:
        return ()  # The counter of FLOPs registers a formula for it, and takes this for a list of no operations.

    def call(_, *args, **kwargs):
        load_all()
        return getattr(module, name)(*args, **kwargs)

    return type(name, (), {"__new__": call})


def _load(name):
    module = sys.modules.get(name)
    if isinstance(module, _Deferred):
        module.__class__ = ModuleType
        module.__loader__.exec_module(module)


def load_all():
    if not _importer.defers:
        return
    _importer.defers = False
    for name in DEFERRED.keys() & sys.modules.keys():
        for each in DEFERRED[name]:
            delattr(sys.modules[name], each)
    usual = gc.get_threshold()
    gc.set_threshold(0)  # As in sitecustomize.py, no collection needs to look at what is imported.
    for name in DEFERRED:
        _load(name)
    gc.freeze()
    gc.set_threshold(*usual)


class AlreadyImported:
    """The loader for a module that was imported while Python looked for it. Python would otherwise run it again."""

    @classmethod
    def spec(cls, name):
        return ModuleSpec(name, cls(), loader_state=sys.modules.pop(name))

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        sys.modules[module.__name__] = module.__spec__.loader_state


class _Importer:
    defers = True
    has_torch = False

    def find_spec(self, name, path, target=None):
        if not self.defers:
            return None
        if name in DEFERRED:
            spec = PathFinder.find_spec(name, path)
            spec.loader_state = spec.loader
            spec.loader = self
            return spec
        if self.has_torch and name.startswith("torch.") and not name.startswith(INDEPENDENT):
            load_all()
            return AlreadyImported.spec(name) if name in sys.modules else None
        return None

    def create_module(self, spec):
        return _Deferred(spec.name)

    def exec_module(self, module):
        """Gives the module its own loader back, which runs it later."""
        module.__loader__ = module.__spec__.loader = module.__spec__.loader_state
        for name in DEFERRED[module.__name__]:
            setattr(module, name, _stand_in(module, name))


_importer = _Importer()


def _after_torch(torch):
    from torch._opaque_base import OpaqueBaseMeta

    # torch does this at the end of a module that is now put off, and makes no `torch.Generator` before.
    torch._C._set_generator_metaclass(OpaqueBaseMeta)
    _importer.has_torch = True


def is_known_build():
    spec = PathFinder.find_spec("torch")
    return bool(spec) and any(Path(spec.origin).parents[1].glob(f"torch-{RELEASE}.*+cpu.dist-info"))


def install():
    sys.meta_path.insert(0, _importer)
    register_post_import_hook(_after_torch, "torch")
