"""An operation with tensors of rank 5 and 6, nine sizes, and optional inputs and outputs."""

from gemmery.authoring import Family, Parameter, Scalar, Tensor, declare_operation

FAULTS = ("none", "ignores_axis_4", "drops_the_bias", "needs_the_gain", "needs_the_copy")
AXES = ("a", "b", "c", "d", "e", "f")


def blend(x, gain, bias, scale):
    y = scale * x * (1 if gain is None else gain[..., None]) + (0 if bias is None else bias)
    return y, x


FAMILY = Family(
    operation=declare_operation(
        name="blend",
        dtypes=("fp32",),
        sizes=(*AXES, "g", "h", "i"),
        tensors=(
            Tensor("x", AXES),
            Tensor("gain", AXES[:5], optional=True),
            Tensor("unread", ("g", "h", "i")),
            Tensor("y", AXES, role="out"),
            Tensor("copy", AXES, role="out", optional=True),
            Tensor("bias", ("f",), optional=True),
        ),
        scalars=(Scalar("scale", 1.0),),
        extremes=(),
        reference=blend,
    ),
    archs=("cpu", "sm_90a"),
    parameters=(),
    options=(Parameter("fault", default="none", choices=FAULTS),),
    spell=lambda point: "plain",
    template_values=lambda point: {"faults": FAULTS},
)
