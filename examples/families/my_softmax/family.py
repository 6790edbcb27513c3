"""A softmax over each row: an operation of its own, and kernels for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmery.authoring import Case, Family, Operand, Operation, Parameter, Tolerance


class Softmax(Operation):
    name = "my_softmax"
    dtypes = ("bf16", "fp16", "fp32")

    def operands(self, case: Case) -> tuple[Operand, ...]:
        shape = case.m, case.n
        return Operand("X", case.dtype, shape), Operand("Y", case.dtype, shape)

    def reference(self, inputs: Sequence[NDArray[Any]]) -> NDArray[np.float64]:
        x = inputs[0].astype(np.float64)
        powers = np.exp(x - x.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))

    def tolerance(self, case: Case) -> Tolerance:
        """Half a last place for each addition of the sum, and a few for the exponential."""
        return Tolerance.one_rounding(case.dtype, relative=2**-24 * (case.n + 32))

    # With no `flops`, it is rated by `bytes_moved`: by default, the size of its operands.


def power_of_two(workers: int) -> str | None:
    return f"workers={workers} is no power of two" if workers & (workers - 1) else None


FAMILY = Family(
    operation=Softmax(),
    archs=(
        *("cpu", "gfx90a", "gfx942", "gfx950"),
        *("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"),
    ),
    parameters=(Parameter("workers", default=256, most=1024),),
    rules=(power_of_two,),
    spell=lambda point: "w{workers}".format(**point),
)
