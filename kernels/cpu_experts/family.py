"""The cpu_experts family: one expert after another, with every thread on each of its products."""

from gemmery.authoring import EXPERTS, Family, Parameter, Point, Tiling
from gemmery.quantization.formats import FORMATS


def template_values(point: Point) -> dict[str, object]:
    return {"format": FORMATS.get(point["operation"].variant_values["weights"])}


FAMILY = Family(
    operation=EXPERTS,
    archs=("cpu",),
    general={},
    parameters=(
        Parameter("block_m", default=384, most=4096),
        Parameter("block_n", default=256, most=4096),
    ),
    template_values=template_values,
    tiling=lambda point: Tiling((point["block_m"], point["block_n"], 0)),
    spell=lambda point: "cpu_{block_m}x{block_n}".format(**point),
)
