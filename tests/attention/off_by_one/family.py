"""Attention with every mask, and an option that plants one fault in it."""

from gemmery.authoring import ATTENTION, Family, Parameter

EDGES = ("left", "right", "first", "end", "diagonal")
OTHERS = ("no_sink", "scaled_sink", "no_cap", "empty_is_nan", "spare_rows_unwritten")
FAULTS = ("none", *(f"{edge}_{way}" for edge in EDGES for way in ("up", "down")), *OTHERS)

FAMILY = Family(
    operation=ATTENTION,
    archs=("cpu",),
    parameters=(),
    options=(Parameter("fault", default="none", choices=FAULTS),),
    spell=lambda point: "planted",
)
