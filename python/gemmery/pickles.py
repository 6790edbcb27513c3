"""The names that saved and exported models hold. They are stored data, so they must never change.

A pickle names a function of this module and a key of `_HOMES`, which leaves the classes free to
move. Older pickles name the modules in `_OLD_MODULES`, which an import hook serves.
"""

import importlib
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .runtime.errors import LoadError

# A release's wheel has a copy of this package in `<wheel>._gemmery`, and stores its own names.
_WHEEL = __name__.rpartition("._gemmery.")[0]
STORED_PACKAGE = f"{_WHEEL}._runtime" if _WHEEL else "gemmery.runtime"
OPERATOR_NAMESPACE = STORED_PACKAGE.replace(".", "_")

# The module that now defines each stored name.
_HOMES = {
    "AttentionRunner": ".models.attention",
    "BlockRunner": ".models.blocks",
    "Chain": ".models.steps",
    "Choice": ".runtime.abi",
    "ConvRunner": ".models.conv",
    "DividedActivation": ".models.packed_layers",
    "ExpertsRunner": ".models.experts",
    "FusedStep": ".models.steps",
    "GenerationMasks": ".models.generation",
    "LayerUse": ".models.summary",
    "LinearRunner": ".models.linears",
    "PackedExperts": ".models.experts_packed",
    "PackedLinear": ".models.packed_layers",
    "PackedWeight": ".calls.quantized",
    "Preshuffled": ".calls.preshuffle",
    "ProjectionsRunner": ".models.projections",
    "Router": ".models.products",
    "Step": ".models.steps",
    "StoredLinear": ".models.packed_layers",
    "accelerated_class": ".models.classes",
    "library_from": ".pickles",
    "load": ".library",
}
_OLD_MODULES = """
    abi origins preshuffling quantized quantized.formats accelerating accelerating.attending
    accelerating.checkpoints accelerating.installing accelerating.linears accelerating.products
    accelerating.steps accelerating.summary
"""

libraries: dict[str, Any] = {}  # each Library that this process has loaded, by its checksum


def _lookup(name: str) -> Any:
    if name == "_blank":
        return blank_module
    if name not in _HOMES:
        raise AttributeError(name)
    return getattr(importlib.import_module(_HOMES[name], __package__), name)


def library_from(path: str, checksum: str) -> Any:
    """The library that a pickle or a traced graph names, which may be loaded already."""
    if checksum not in libraries:
        try:
            library = _lookup("load")(path)
        except LoadError as error:
            raise LoadError(
                f"{error}. This was saved with a library from there; "
                "if that has moved, load it first from where it is now"
            ) from None
        if library._origin.checksum != checksum:
            warnings.warn(f"{path} has changed since this was saved with it", stacklevel=2)
        libraries[checksum] = library
    return libraries[checksum]


def blank(name: str) -> Any:
    """An empty instance of the named class, for pickle or deepcopy to fill."""
    return object.__new__(_lookup(name))


def blank_module(original: type) -> Any:
    """An empty accelerated module of the class `original`, for pickle or deepcopy to fill."""
    return object.__new__(_lookup("accelerated_class")(original))


class PickledByName:
    """The base of a class that is pickled by its key in `_HOMES`."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (type(self).__name__,), self.__getstate__()


class _OldModuleFinder:
    """An import hook that makes each of `_OLD_MODULES` a view of `_HOMES`."""

    names = (STORED_PACKAGE, *(f"{STORED_PACKAGE}.{name}" for name in _OLD_MODULES.split()))

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name in self.names else None

    def create_module(self, spec: ModuleSpec) -> None:
        """Asks for an ordinary module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _lookup


sys.meta_path.append(_OldModuleFinder())
