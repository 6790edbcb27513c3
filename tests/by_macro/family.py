"""Reverses a vector with a function that has the same symbol in every kernel, but other code."""

from gemmery.authoring import Family, Parameter, Tensor, Tolerance, declare_operation

FAMILY = Family(
    operation=declare_operation(
        name="reverse",
        dtypes=("fp32",),
        sizes=("n",),
        tensors=(Tensor("x", ("n",)), Tensor("y", ("n",), role="out")),
        reference=lambda x: x[::-1],
        tolerance=lambda dtype: Tolerance.one_rounding(dtype),
    ),
    archs=("cpu",),
    parameters=(Parameter("length"),),
    spell=lambda point: f"n{point['length']}",
)
