"""The family whose template wraps a user's unchanged source file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gemmery.families import Family, Point
from gemmery.sweep.existing.macros import Macro


@dataclass(frozen=True, eq=False)
class ExistingFamily(Family):
    """The family of a kernel block. Its folder is the one that holds the source."""

    given_name: str = ""
    sizes_taken: Callable[[Point], int] = lambda point: 0
    sweep_file: str = ""
    macros: Sequence[Macro] = ()
    only_for_source: Sequence[Macro] = ()  # the parameters that no expression in the sweep uses

    def reach(self, point: Point) -> int:
        return self.sizes_taken(point)

    def flags_at(self, point: Point) -> tuple[str, ...]:
        return tuple(x for macro in self.macros for x in macro.flags.get(point[macro.key], ()))

    @property
    def name(self) -> str:
        return self.given_name

    @property
    def template(self) -> Path:
        return Path("existing_parts.hpp.j2")
