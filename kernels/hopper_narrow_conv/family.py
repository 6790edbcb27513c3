"""The hopper_narrow_conv family: patches in shared memory and mma.sync, for few input channels.

It serves depthwise layers, narrow groups and the first layer of a network.
"""

from gemmery.authoring import CONV, Family, Parameter, Tiling

FAMILY = Family(
    operation=CONV,
    archs=("sm_90a",),
    parameters=(Parameter("rows", default=8, choices=tuple(range(2, 17))),),
    options=(
        Parameter("warps", default=8, most=9),
        Parameter("stages", default=2, most=4),
        Parameter("pdl", default=False, choices=(False, True)),
    ),
    tiling=lambda point: Tiling(persistent=True),
    spell=lambda point: "hopper_narrow_{rows}".format(**point),
)
