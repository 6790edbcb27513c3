"""A release's name and version, and the file names that follow from them."""

import re
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError

_VERSION = r"\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?"


@dataclass(frozen=True)
class Identity:
    name: str
    version: str
    target: str  # the arch, or for the cpu its instruction set
    machine: str

    @classmethod
    def of(cls, name: str, version: str, arch: Arch, machine: str) -> "Identity":
        module = name.replace("-", "_")
        if (
            not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", module)
            or len(module) > 120
            or module == "gemmery"
        ):
            raise InputError(
                f"release_name={name}: it becomes a Python module, so it must be up to 120 "
                "lower-case letters, digits and single underscores, and not 'gemmery'"
            )
        if not re.fullmatch(_VERSION, version, re.ASCII):
            raise InputError(
                f"release_version={version}: it must look like 1.2, 1.2rc1 or 1.2+cu13"
            )
        return cls(module, version, arch.isa or arch.name, machine)

    @property
    def library(self) -> str:
        return f"lib/lib{self.name}.so"

    @property
    def stem(self) -> str:
        return f"{self.name}-{self.version}"

    @property
    def wheel_tag(self) -> str:
        return f"py3-none-linux_{self.machine}"

    @property
    def archive(self) -> str:
        return f"{self.stem}-{self.target}.tar.gz"

    @property
    def wheel(self) -> str:
        return f"{self.stem}-{self.wheel_tag}.whl"

    def files_in(self, folder: Path) -> list[Path]:
        release = [
            folder / "release" / name
            for name in ("manifest.json", self.library, "include/gemmery.h")
        ]
        return [*release, folder / "dist" / self.archive, folder / "dist" / self.wheel]
