"""`Library.elementwise`."""

from typing import Any

from ..runtime.abi import Binary
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .kernels import find_kernels, listing
from .operands import as_matrix, check_out_dtype, dtype_argument


class ElementwiseCalls(Caller):
    """The method for elementwise operations."""

    def elementwise(
        self, op: str, x: Any, *others: Any, out: Any = None, out_dtype: Any = None
    ) -> Any:
        """Applies `op`, which is convert, square or add. By default the output has x's dtype."""
        settings = (op, dtype_argument(out_dtype))
        return self._call("elementwise", (x, *others, out), (len(others) + 1,), settings)[0]


@describes("elementwise")
def _elementwise(binary: Binary, arrays: Arrays, op: str, out_dtype: str | None) -> Call:
    last = len(arrays) - 1
    views = [arrays.view("input", i) for i in range(last)]
    shape, dtype = views[0].shape, out_dtype or views[0].dtype
    views.append(out := arrays.optional("out", last) or arrays.output("out", last, shape, dtype))
    check_out_dtype(out_dtype, out)
    if any(view.shape != shape for view in views) or not shape:
        raise OperandError(f"shape: {[v.shape for v in views]} must be one, with a dimension")
    if not (kernels := find_kernels(binary, "elementwise", op=str(op), output=out.dtype)):
        raise UnsupportedError(
            f"operation: this library has no elementwise {op} to {out.dtype}; "
            f"it has {listing(find_kernels(binary))}"
        )
    return Call(kernels[0].operation, [as_matrix("an operand", view) for view in views])
