"""A release's name and version, and the file names that follow from them."""

import importlib.util
import keyword
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

from gemmery.archs import Arch
from gemmery.errors import InputError

# Names that a release must not take, since its users import or link them beside it.
_PACKAGES = {
    "gemmery", "numpy", "ml_dtypes", "torch", "torchvision", "torchaudio", "torchao", "triton",
    "cupy", "jax", "jaxlib", "scipy", "tensorflow", "transformers", "vllm", "cuda", "nvidia", "hip",
    "rocm", "pip", "setuptools", "wheel", "packaging",
}  # fmt: skip
_LIBRARIES = {
    "c", "m", "z", "dl", "rt", "pthread", "gcc", "gcc_s", "gomp", "omp", "blas", "openblas", "c10",
    "cudart", "cublas", "cudnn", "nccl", "nvrtc", "amdhip64", "hipblas", "hipblaslt", "rocblas",
}  # fmt: skip


@dataclass(frozen=True)
class Identity:
    name: str
    version: str
    target: str  # the arch, or for the cpu its instruction set

    @classmethod
    def of(cls, name: str, version: str, arch: Arch) -> "Identity":
        module = name.replace("-", "_")
        if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", module) or len(module) > 120:
            raise InputError(
                f"release_name={name}: it becomes a Python module, so it must be up to 120 "
                "lower-case letters, digits and single underscores"
            )
        if conflict := _name_conflict(module):
            raise InputError(
                f"release_name={name}: it becomes a Python module and lib{module}.so, and that "
                f"name is already {conflict}; choose another, such as {module}_kernels"
            )
        if not _is_version(version):
            raise InputError(
                f"release_version={version}: it must look like 1.2, 1.2rc1 or 1.2+cu13"
            )
        return cls(module, version, arch.isa or arch.name)

    @property
    def library(self) -> str:
        return f"lib/lib{self.name}.so"

    @property
    def stem(self) -> str:
        return f"{self.name}-{self.version}"

    @property
    def archive(self) -> str:
        return f"{self.stem}-{self.target}.tar.gz"

    @property
    def wheel_version(self) -> str:
        """The version with the target as a local label, as in 1.2+sm90a.

        No wheel tag can name a GPU, so without the label pip would confuse two targets' wheels. A
        name that ends with the target needs none.
        """
        version = Version(self.version)
        if self.name.endswith("_" + self.target.replace("-", "_")):
            return str(version)
        label = self.target.replace("_", "")
        return str(Version(f"{version}{'.' if version.local else '+'}{label}"))

    @property
    def wheel_stem(self) -> str:
        return f"{self.name}-{self.wheel_version}"

    def wheel(self, platform_tag: str) -> str:
        return f"{self.wheel_stem}-py3-none-{platform_tag}.whl"

    def files_in(self, folder: Path) -> list[Path]:
        """List the main outputs, except the wheel, whose name is known only after the link."""
        release = [
            folder / "release" / name
            for name in ("manifest.json", self.library, "include/gemmery.h")
        ]
        return [*release, folder / "dist" / self.archive]


def _is_version(text: str) -> bool:
    """Whether pip, CMake, pkg-config and a file name all accept the text as a version."""
    try:
        Version(text)
    except InvalidVersion:
        return False
    return re.fullmatch(r"[0-9][a-z0-9.+]*", text) is not None


def _name_conflict(module: str) -> str | None:
    if keyword.iskeyword(module):
        return "a keyword of Python"
    if module in sys.stdlib_module_names:
        return "a module of Python's own"
    if module in _LIBRARIES:
        return "a library that programs link"
    if module in _PACKAGES or _is_installed_and_no_release(module):
        return "another package's"
    return None


def _is_installed_and_no_release(module: str) -> bool:
    spec = None if module in sys.modules else importlib.util.find_spec(module)
    file = spec.origin if spec else getattr(sys.modules.get(module), "__file__", None)
    path = Path(file or "")
    return (
        bool({"site-packages", "dist-packages"} & set(path.parts))
        and not (path.parent / "release/manifest.json").exists()
    )
