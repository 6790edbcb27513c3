"""`load`, and the `Library` that it returns."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from . import pickles
from .calls.attention import AttentionCalls
from .calls.conv import ConvCalls
from .calls.declarations import function_for, read_declarations, with_functions
from .calls.declared import DeclaredCalls
from .calls.elementwise import ElementwiseCalls
from .calls.experts import ExpertsCalls
from .calls.gemm import GemmCalls
from .calls.kernels import find_kernels
from .calls.layers import LayerCalls
from .calls.preshuffle import PreshuffleCalls
from .calls.projections import ProjectionCalls
from .calls.quantized import QuantizedCalls
from .frameworks import adapter_for, add_operators, launcher_for, launchers, repeaters
from .runtime.loader import load_release
from .runtime.release import Release


class Library(
    # Before each call, compiled code checks every base up to the one whose method it used.
    LayerCalls,
    ProjectionCalls,
    AttentionCalls,
    ConvCalls,
    DeclaredCalls,
    ElementwiseCalls,
    ExpertsCalls,
    GemmCalls,
    PreshuffleCalls,
    QuantizedCalls,
):
    """A release, or one kernel, with a method for each call. Threads may share a library."""

    _repeaters = repeaters

    def __init__(self, release: Release) -> None:
        self._release, self._origin = release, release.origin
        kernels = (each for part in release.parts.values() for each in find_kernels(part.binary))
        self._declarations = read_declarations(kernels, release.operations)
        for each in with_functions(self._declarations):
            if not hasattr(Library, each.name):
                setattr(self, each.name, function_for(each, self.run))
        self._parts = {
            target: self if part is release else Library(part)
            for target, part in release.parts.items()
        }
        pickles.libraries[release.origin.checksum] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.library_from, tuple(self._origin)

    def __copy__(self) -> "Library":
        return self

    def __deepcopy__(self, copies: object) -> "Library":
        return self

    def __repr__(self) -> str:
        return f"<gemmery.Library: {len(self.kernels)} kernels for {self.arch}>"

    @property
    def arch(self) -> str:
        return self._release.arch

    @property
    def kernels(self) -> tuple[str, ...]:
        return self._release.kernels

    @property
    def parts(self) -> Mapping[str, "Library"]:
        """The libraries of a merged release that could be loaded, by arch or instruction set."""
        return dict(self._parts)

    def _call(
        self, name: str, arrays: Sequence[Any], written: Sequence[int], settings: tuple[Any, ...]
    ) -> list[Any]:
        launch = launchers.get(type(arrays[0])) or launcher_for(arrays[0])
        return launch(self, name, arrays, written, settings)

    def _adapter_for(self, array: Any) -> Any:
        return adapter_for(array)


def load(path: str | os.PathLike[str]) -> Library:
    """Loads a release's folder, or one kernel's `.so`. A release adds `torch.ops.<its name>`."""
    library = Library(load_release(Path(path)))
    if library._release.name:
        add_operators(library)
    return library
