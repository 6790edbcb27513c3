"""Reads how a `__global__` function is launched, and which archs a source is for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gemmery.archs import ARCHS, Arch
from gemmery.errors import NoKernels
from gemmery.sweep.documents import Entry
from gemmery.sweep.existing.arguments import Argument
from gemmery.sweep.existing.sources import GPU_SUFFIXES, Source
from gemmery.sweep.expressions import Expression, Vocabulary
from gemmery.sweep.restrictions import listed
from gemmery.sweep.spaces import is_by_arch

GEOMETRY_KEYS = ("grid", "block", "cluster", "shared_bytes")


@dataclass(frozen=True)
class Geometry:
    """A launch's extents. A host function has none."""

    grid: Sequence[Expression] = ()
    block: Sequence[Expression] = ()
    cluster: Sequence[Expression] = ()
    shared_bytes: Expression | None = None

    @property
    def expressions(self) -> list[Expression]:
        return [*self.grid, *self.block, *self.cluster, *filter(None, [self.shared_bytes])]


def read_geometry(block: Entry, fields: Mapping[str, Entry], vocabulary: Vocabulary) -> Geometry:
    extents = {key: [*map(vocabulary.read, listed(fields.get(key)))] for key in GEOMETRY_KEYS[:3]}
    for key in (key for key in extents if len(extents[key]) > 3):
        raise fields[key].error(f"it has {len(extents[key])} extents, and the most is 3")
    shared = vocabulary.read(fields["shared_bytes"]) if "shared_bytes" in fields else None
    geometry = Geometry(**extents, shared_bytes=shared)
    if geometry.expressions and not geometry.grid:
        raise block.error("the key 'grid' is missing")
    return geometry


def check_arch(
    block: Entry,
    fields: Mapping[str, Entry],
    geometry: Geometry,
    sources: Sequence[Source],
    arguments: Sequence[Argument],
    arch: Arch,
) -> None:
    """Raise NoKernels if a C, C++, CUDA or HIP source is for another arch."""
    if geometry.grid and not geometry.block:
        raise block.error("the key 'block' is missing")
    suffixes = {source.path.suffix.lower() for source in sources}
    is_for_gpus = (
        (bool(geometry.grid) and suffixes != {".c"})
        or any(argument.role == "stream" for argument in arguments)
        or not suffixes.isdisjoint(GPU_SUFFIXES)
    )
    if not is_by_arch(block.fields()["source"]) and is_for_gpus == (arch.kind == "cpu"):
        served = ", ".join(n for n, each in ARCHS.items() if (each.kind != "cpu") == is_for_gpus)
        names = " with ".join(source.path.name for source in sources)
        reason = f"{names} is not for arch={arch.name}; it is for: {served}"
        raise NoKernels(str(fields["source"].error(reason)))


def is_global(function: str, source: Source) -> bool:
    name = function.partition("<")[0].rpartition(":")[2].strip()
    return bool(re.search(rf"__global__[^;{{}}]*\b{name}\s*\(", source.code))
