"""`Library.projections`: several linear layers of one input, in one call."""

from collections.abc import Sequence
from typing import Any

from ..runtime.abi import Binary, View
from ..runtime.errors import OperandError, UnsupportedError
from ..runtime.plans import Arrays, Call, describes
from .caller import Caller
from .gemm_abi import MOST_PROJECTIONS, absent, variant_arguments
from .kernels import Kernel
from .layers import layer_kernels, result_shape
from .operands import addend, as_matrix, rows_of, transposed
from .quantized import PackedWeight, packed_kernel


class ProjectionCalls(Caller):
    """The method for layers that share an input, such as attention's q, k and v."""

    def projections(
        self,
        x: Any,
        weights: Sequence[Any],
        biases: Sequence[Any] | None = None,
        *,
        kernel: str | None = None,
        options: str | None = None,
    ) -> list[Any]:
        """Returns x @ weight.T + bias for each of up to four weights of (N, K).

        The weights may differ in N. They are all dense, or all packed in one format. Any bias may
        be None. A kernel for a few tokens computes all the results in one launch.
        """
        if not isinstance(weights, list | tuple) or type(weights) is PackedWeight:
            raise OperandError(f"type: weights is a {type(weights).__name__}, not a list")
        count = len(weights)
        if not 1 <= count <= MOST_PROJECTIONS:
            raise OperandError(f"weights: there are {count}, and not 1 to {MOST_PROJECTIONS}")
        if biases is None:
            biases = [None] * count
        elif not isinstance(biases, list | tuple) or len(biases) != count:
            raise OperandError(f"biases: they must be a list of {count}, like the weights")
        weights = [getattr(weight, "packed", weight) for weight in weights]
        packed = [weight for weight in weights if type(weight) is PackedWeight]
        packing: tuple[Any, ...] = ()
        if packed:
            if [weight.format for weight in packed] != [packed[0].format] * count:
                raise OperandError("weights: they must all be dense, or all packed in one format")
            if any([weight.is_reordered for weight in packed]):  # noqa: C419
                raise UnsupportedError("weights: a reordered one needs a call of linear to itself")
            packing = (packed[0].format, tuple([tuple(weight.shape) for weight in packed]))
            weights = [weight.array for weight in packed]
        arrays = [x]
        for index in range(count):
            arrays += [weights[index], biases[index]]
        written = tuple(range(len(arrays), len(arrays) + count))
        settings = (kernel, options, *packing)
        return self._call("projections", (*arrays, *[None] * count), written, settings)


def _dense_weight(
    binary: Binary, arrays: Arrays, position: int, forced: str | None
) -> tuple[Kernel, View, int]:
    """A kernel for the weight at that position, the weight as that kernel's B, and its N."""
    x, name = arrays.view("x", 0), f"weight {position // 2}"
    n = result_shape(x, arrays.view(name, position), name)[-1]
    kernels = layer_kernels(binary, "linear", x.dtype, forced)
    found = min(kernels, key=lambda each: (each.layout != "rcr", each.layout != "rrr"))
    weight = rows_of(arrays, position, name, "r" if found.layout[1] == "c" else "c")
    return found, transposed(weight), n


@describes("projections")
def _projections(
    binary: Binary, arrays: Arrays, kernel: str | None, options: str | None,
    format: str = "", shapes: Sequence[tuple[int, int]] = (),
) -> Call:  # fmt: skip
    """The arrays are x, then each weight followed by its bias, and then the outputs."""
    x, count, members = arrays.view("x", 0), len(arrays) // 3, []
    for index, at in enumerate(range(1, 2 * count, 2)):
        if format:
            found = packed_kernel(binary, format, "linear", x, *shapes[index])
            weight, n = arrays.view(f"weight {index}", at), shapes[index][0]
        else:
            found, weight, n = _dense_weight(binary, arrays, at, kernel)
        bias = absent(x.dtype)
        if arrays.has(at + 1):
            bias = addend(arrays, at + 1, f"bias {index}", (n,), n)
            if bias.dtype != x.dtype:
                raise OperandError(f"dtype: bias {index} is {bias.dtype}, and x is {x.dtype}")
        out = arrays.output("out", 1 + 2 * count + index, (*x.shape[:-1], n), x.dtype)
        members.append([weight, bias, absent(x.dtype), as_matrix("out", out)])
    if count > found.projections:
        raise UnsupportedError(
            f"variant: this library's {found.operation} takes one layer at a time; one that is "
            "built now for fp16 or bf16 takes several"
        )
    # A release chooses its kernel by the last member's sizes, so the widest goes there.
    if all(isinstance(member[-1].shape[1], int) for member in members):
        members.sort(key=lambda member: member[-1].shape[1])
    a = rows_of(arrays, 0, "x", found.layout[0])
    operands = [view for member in members for view in (a, *member)]
    return Call(found.operation, operands, variant_arguments(), kernel, options)
