"""`Library.gemm` and `Library.select`: the plain matrix product."""

from typing import Any

from ..runtime.abi import Binary, Choice
from ..runtime.dtypes import DTYPES
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, Plan, describes
from .gemm_abi import gemm_arguments
from .gemm_variants import DEFAULT_SETTINGS, GemmVariantCalls, Settings
from .operands import as_matrix
from .preshuffle import Preshuffled


class GemmCalls(GemmVariantCalls):
    """The methods for a plain GEMM. A preshuffled B makes it a variant."""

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
        if type(b) is Preshuffled:
            return self.fused_gemm(
                a, b, out=out, alpha=alpha, beta=beta, kernel=kernel, options=options
            )
        return self._call("gemm", (a, b, out), (2,), (alpha, beta, kernel, options))[0]

    def select(self, a: Any, b: Any, out: Any = None) -> Choice:
        """Which kernel `gemm` would run on these operands, with which options."""
        adapter, binary = self._adapter_for(a), self._release.binary_for(a)
        return Plan(adapter, binary, "gemm", (a, b, out), (2,), DEFAULT_SETTINGS).call.choice


@describes("gemm")
def _gemm(binary: Binary, arrays: Arrays, *given: Any) -> Call:
    a, b, out = arrays.view("a", 0), arrays.view("b", 1), arrays.optional("out", 2)
    for name, view in (("a", a), ("b", b), ("out", out)):
        if view and view.dtype not in ("fp16", "bf16"):
            raise UnsupportedError(
                f"dtype: {name} is {DTYPES[view.dtype].framework_name}, not float16 or bfloat16"
            )
    if not a.shape or len(b.shape) != 2 or a.shape[-1] != b.shape[0]:
        raise OperandError(
            f"shape: a is {a.shape} and b is {b.shape}; they must be (..., K) and (K, N)"
        )
    shape, settings = (*a.shape[:-1], b.shape[1]), Settings(*given)
    settings.check(has_out=out is not None)
    operands = as_matrix("a", a), b, as_matrix("out", arrays.output("out", 2, shape, a.dtype))
    arguments = gemm_arguments(settings.alpha, settings.beta)
    return Call("gemm", operands, arguments, settings.kernel, settings.options)
