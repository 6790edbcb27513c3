"""The direct_conv family: a thread for each output, for the calls that other kernels decline."""

from gemmery.authoring import ARCHS, CONV, Family, Parameter, Tiling

FAMILY = Family(
    operation=CONV,
    archs=tuple(name for name in ARCHS if name != "cpu"),
    general={},
    parameters=(Parameter("threads", default=256, choices=(64, 128, 256, 512)),),
    tiling=lambda point: Tiling(threads=point["threads"]),
    spell=lambda point: "direct_{threads}".format(**point),
)
