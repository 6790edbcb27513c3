"""What `gemmery.load` returns."""

import sys
from typing import Any

import numpy as np

from . import numpy_arrays
from .abi import Binary, Choice
from .errors import OperandError
from .operands import Settings

_DEFAULTS = Settings()
_adapters: dict[type, Any] = {np.ndarray: numpy_arrays}


def _adapter_for(a: object) -> Any:
    """The module for an array's framework, which is never imported before the caller has."""
    adapter: Any
    if isinstance(a, np.ndarray):
        adapter = numpy_arrays
    elif "torch" in sys.modules and isinstance(a, sys.modules["torch"].Tensor):
        from . import torch_tensors as adapter

        if sys.modules["torch"].compiler.is_compiling():
            return adapter  # remembering it would invalidate the graph being traced
    elif "cupy" in sys.modules and isinstance(a, sys.modules["cupy"].ndarray):
        from . import cupy_arrays as adapter
    else:
        raise OperandError(f"type: a is a {type(a).__name__}, not a NumPy, PyTorch or CuPy array")
    _adapters[type(a)] = adapter
    return adapter


class Library:
    """A release, or one kernel. It may be used from several threads at once."""

    def __init__(self, binary: Binary) -> None:
        self._binary = binary

    def __repr__(self) -> str:
        return f"<gemmery.Library: {len(self.kernels)} kernels for {self.arch}>"

    @property
    def arch(self) -> str:
        return self._binary.arch

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._binary.traits)

    def gemm(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        alpha: float = 1.0,
        beta: float = 0.0,
        kernel: str | None = None,
        options: str | None = None,
    ) -> Any:
        """Returns alpha * a @ b + beta * out, for `a` of (..., K) and `b` of (K, N).

        `kernel` forces one of `kernels`, and `options` sets its run-time options.
        """
        if b is None:
            raise OperandError("type: b is None")
        if out is None and beta != 0:
            raise OperandError("beta: it scales the old contents of out, and no out was given")
        adapter = _adapters.get(type(a)) or _adapter_for(a)
        return adapter.gemm(self._binary, a, b, out, Settings(alpha, beta, kernel, options))

    def select(self, a: Any, b: Any, out: Any = None) -> Choice:
        """Which kernel `gemm` would run on these operands, with which options."""
        choice: Choice = _adapter_for(a).plan(self._binary, a, b, out, _DEFAULTS).choice
        return choice
