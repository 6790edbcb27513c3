"""A release, or a single kernel, that has been loaded."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .abi import Binary


class Origin(NamedTuple):
    """Identifies a release to another process."""

    path: str = ""
    checksum: str = ""  # of a release's manifest, or of a single kernel's file


class Release:
    """One architecture's shared library, with what its manifest says about it."""

    def __init__(self, binary: Binary, origin: Origin, manifest: Mapping[str, Any]) -> None:
        self.binary, self.origin = binary, origin
        self.arch, self.kernels = binary.arch, tuple(binary.traits)
        self.name = str(manifest.get("name", ""))  # a single kernel has none
        self._operations: Mapping[str, Any] = manifest.get("operations", {})
        self.choices = manifest.get("choices", ())  # the tuned problems and their winners
        self.is_batch_invariant = bool(manifest.get("batch_invariant"))
        self._target = str(manifest.get("isa") or binary.arch)

    @property
    def parts(self) -> Mapping[str, "Release"]:
        """The single-architecture releases that are loaded, by arch or instruction set."""
        return {self._target: self}

    @property
    def operations(self) -> Mapping[str, Any]:
        """The description and the backward of each declared operation that has one, by name."""
        return self._operations

    def part_on(self, device: Any) -> "Release":
        """The part that would serve a PyTorch device."""
        return self

    def binary_for(self, array: Any) -> Binary:
        """The shared library that would serve a call on this array."""
        return self.binary
