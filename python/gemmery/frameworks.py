"""Finds the code for an array's framework, which is never imported before the caller has."""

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

Caller = Callable[..., list[Any]]
callers: dict[type, Caller] = {np.ndarray: partial(call_on_arrays, numpy_arrays)}


def adapter_for(a: object) -> Any:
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


def caller_for(a: object) -> Caller:
    """For the types that `callers` lacks. To add a tensor's would invalidate compiled graphs."""
    if "torch" in sys.modules and isinstance(a, sys.modules["torch"].Tensor):
        from .pytorch.custom_op import call

        return call
    return partial(call_on_arrays, adapter_for(a))


def _join_pytorch() -> None:
    # A PyTorch that we cannot work with must still import. The first call on a tensor reports it.
    with suppress(Exception):
        from .pytorch.custom_op import call
        from .pytorch.tensors import PLAIN_TYPES

        callers.update(dict.fromkeys(PLAIN_TYPES, call))


class _PyTorchWatcher:
    """An import hook that changes nothing but to call `_join_pytorch` once PyTorch is in."""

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

            def execute_and_join(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:
                    _join_pytorch()

            spec.loader.exec_module = execute_and_join  # type: ignore[method-assign]
        return spec


def join_pytorch_when_imported() -> None:
    """An exported program loads only where our operator exists, whichever import came first."""
    if "torch" in sys.modules:
        _join_pytorch()
    else:
        sys.meta_path.insert(0, _PyTorchWatcher())
