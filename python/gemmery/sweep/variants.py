"""Reads a sweep's `variant`: one mapping of parameters to values, or a list of them."""

import itertools
import math
from collections.abc import Mapping

from gemmery.archs import Arch
from gemmery.contracts.operation import Operation
from gemmery.contracts.ops import Op
from gemmery.errors import InputError
from gemmery.sweep.documents import Entry
from gemmery.sweep.spaces import read_parameters

MOST_VARIANTS = 1000


def read_variants(
    entry: Entry, operation: Operation, arch: Arch, ops: Mapping[str, Op]
) -> tuple[Operation, ...]:
    parameters = operation.variant_parameters(ops)
    variants: dict[str, Operation] = {}
    for item in entry.items():
        fields = item.fields(parameter.name for parameter in parameters)
        values = read_parameters(item, fields, parameters, "the operation")
        if len(variants) + math.prod(map(len, values.values())) > MOST_VARIANTS:
            raise item.error(f"there are more variants than the limit of {MOST_VARIANTS:,}")
        for combination in itertools.product(*values.values()):
            try:
                variant = operation.variant(dict(zip(values, combination, strict=True)), arch, ops)
            except InputError as error:
                raise item.error(str(error)) from None
            variants.setdefault(variant.name, variant)
    if not variants:
        raise entry.error("it is an empty list")
    return tuple(variants.values())
