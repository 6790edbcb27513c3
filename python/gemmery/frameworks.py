"""Finds the code for an array's framework. Gemmery never imports a framework first."""

import importlib.util
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from .runtime import numpy_arrays
from .runtime.errors import OperandError
from .runtime.plans import call_on_arrays

Launcher = Callable[..., list[Any]]
launchers: dict[type, Launcher] = {np.ndarray: partial(call_on_arrays, numpy_arrays)}
repeaters: dict[type, Callable[..., Any]] = {}
_awaiting_pytorch: dict[str, Any] = {}  # the last library that was loaded under each name


def adapter_for(a: object) -> Any:
    """The module that reads the geometry and the addresses of arrays like `a`."""
    adapter: Any
    if isinstance(a, np.ndarray):
        adapter = numpy_arrays
    elif "torch" in sys.modules and isinstance(a, sys.modules["torch"].Tensor):
        from .pytorch import tensors as adapter
    elif "cupy" in sys.modules and isinstance(a, sys.modules["cupy"].ndarray):
        from .runtime import cupy_arrays as adapter
    else:
        raise OperandError(f"type: a is a {type(a).__name__}, not a NumPy, PyTorch or CuPy array")
    return adapter


def launcher_for(a: object) -> Launcher:
    """The launcher for a type that `launchers` lacks. Adding it would force recompilation."""
    if "torch" in sys.modules and isinstance(a, sys.modules["torch"].Tensor):
        from .pytorch.custom_op import call

        return call
    return partial(call_on_arrays, adapter_for(a))


def add_operators(library: Any) -> None:
    """Defines a release's named operators now, or once PyTorch has been imported."""
    _awaiting_pytorch[library._release.name] = library
    if "torch" in sys.modules:
        _register_with_pytorch()


def _register_with_pytorch() -> None:
    # A PyTorch that we cannot work with must still import. The first call on a tensor reports it.
    with suppress(Exception):
        from .pytorch.custom_op import call
        from .pytorch.named_ops import define_operators
        from .pytorch.repeats import repeat
        from .pytorch.tensors import PLAIN_TYPES

        launchers.update(dict.fromkeys(PLAIN_TYPES, call))
        repeaters.update(dict.fromkeys(PLAIN_TYPES, repeat))
        while _awaiting_pytorch:
            define_operators(_awaiting_pytorch.popitem()[1])


class _PyTorchImportHook:
    """An import hook that calls `_register_with_pytorch` once PyTorch has been imported."""

    searching = False

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _register_with_pytorch()

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


# An exported program loads only if the custom operator exists, whichever import came first.
if "torch" in sys.modules:
    _register_with_pytorch()
else:
    sys.meta_path.insert(0, _PyTorchImportHook())
