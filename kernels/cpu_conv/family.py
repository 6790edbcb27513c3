"""The cpu_conv family: the cpu's blocked product over gathered windows, or vectors of channels."""

from gemmery.authoring import CONV, Family, Parameter, Tiling

FAMILY = Family(
    operation=CONV,
    archs=("cpu",),
    general={},
    parameters=(
        Parameter("block_m", default=1024, most=8192),
        Parameter("block_n", default=512, most=8192),
    ),
    tiling=lambda point: Tiling((point["block_m"], point["block_n"], 0)),
    spell=lambda point: "cpu_{block_m}x{block_n}".format(**point),
)
