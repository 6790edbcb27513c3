"""Finds the installed PyTorch, without importing it, and the flags that build against it."""

import importlib.util
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gemmery.archs import Arch
from gemmery.errors import InputError
from gemmery.locations import DATA
from gemmery.toolchains.toolchain import KERNELS

# Without this flag, an extension gets small stand-ins for PyTorch's slowest headers.
ALL_OF_PYTORCH = "-DGEMMERY_ALL_OF_PYTORCH"
LEAN_FOLDER = f"{KERNELS}/common/existing/pytorch/lean"
LEAN_FLAGS = (f"-I{LEAN_FOLDER}", "-DAT_PER_OPERATOR_HEADERS")
_LONGEST_NAME = 100
_OLDEST = (2, 7)  # the first whose wheels all have the C++11 ABI
# PyTorch builds extensions with these, since its half types clash with the vendor's operators.
NO_HALF_OPERATORS = {
    "nvidia": (
        "__CUDA_NO_HALF_OPERATORS__", "__CUDA_NO_HALF_CONVERSIONS__",
        "__CUDA_NO_HALF2_OPERATORS__", "__CUDA_NO_BFLOAT16_CONVERSIONS__",
    ),
    "amd": ("__HIP_NO_HALF_OPERATORS__", "__HIP_NO_HALF_CONVERSIONS__"),
}  # fmt: skip
# By kind of arch: the name in PyTorch's libraries, and the compiler's flags.
_GPUS = {
    "nvidia": ("cuda", ("--expt-relaxed-constexpr", "--extended-lambda", "-DUSE_CUDA")),
    "amd": ("hip", ("-DUSE_ROCM", "-DHIPBLAS_V2", "-U__CLANG_CUDA_WRAPPERS_COMPLEX")),
}
# kernels/common/existing/pytorch/streams.hpp puts these on the call's stream.
_WRAPPED = (
    "__{}PushCallConfiguration", "{}Memset", "{}MemsetAsync", "{}MemcpyAsync",
    "{}DeviceSynchronize", "{}StreamSynchronize",
)  # fmt: skip


@dataclass(frozen=True)
class PyTorchInstallation:
    folder: Path
    version: str

    def flags(self, arch: Arch) -> list[str]:
        return [*self._compile_flags(arch), *self._link_flags(arch)]

    def operator_headers(self, names: Iterable[str]) -> list[str]:
        """List the header of each name that is one of ATen's operators."""
        headers = (f"ATen/ops/{name}.h" for name in sorted(set(names)) if len(name) < _LONGEST_NAME)
        return [header for header in headers if (self.folder / "include" / header).is_file()]

    def _compile_flags(self, arch: Arch) -> list[str]:
        include = self.folder / "include"
        folders = [include, include / "torch/csrc/api/include", Path(sysconfig.get_path("include"))]
        flags = [
            f"-std=c++{self._standard()}",
            "-DTORCH_EXTENSION_NAME=extension",
            "-DTORCH_API_INCLUDE_EXTENSION_H",
        ]
        if arch.kind == "nvidia":
            # ATen includes cuBLAS and cuSPARSE, which a small toolkit lacks and pip has installed.
            folders += sorted(self.folder.parent.glob("nvidia/*/include"))
        if arch.kind != "cpu":
            flags += [*_GPUS[arch.kind][1], *(f"-D{x}" for x in NO_HALF_OPERATORS[arch.kind])]
        return [*flags, *(x for each in folders if each.is_dir() for x in ("-isystem", str(each)))]

    def _standard(self) -> str:
        config = self.folder / "share/cmake/Torch/TorchConfig.cmake"
        stated = config.is_file() and re.search(r"CXX_STANDARD (\d+)", config.read_text())
        return stated[1] if stated else "17"

    def _link_flags(self, arch: Arch) -> list[str]:
        """These go straight to the linker, so the library records no folder of this machine."""
        libraries = ["c10", "torch_cpu"]
        if arch.kind != "cpu":
            gpu = _GPUS[arch.kind][0]
            if not (self.folder / f"lib/libtorch_{gpu}.so").is_file():
                wanted = "CUDA" if arch.kind == "nvidia" else "ROCm"
                raise InputError(
                    f"arch={arch.name} needs PyTorch's build for {wanted}; this is {self.version}"
                )
            libraries += [f"c10_{gpu}", f"torch_{gpu}"]
        words = ["--as-needed", f"-L{self.folder / 'lib'}", *(f"-l{x}" for x in libraries)]
        return [f"-Wl,{word}" for word in words]


def lean_headers() -> list[str]:
    return [str(path.relative_to(DATA)) for path in (DATA / LEAN_FOLDER).rglob("*.h")]


def stream_flags(arch: Arch) -> list[str]:
    """The flags that keep a host function's work on the call's stream."""
    names = (name.format(_GPUS[arch.kind][0]) for name in _WRAPPED if arch.kind != "cpu")
    return [f"-Wl,--wrap={name}" for name in names]


def find_pytorch() -> PyTorchInstallation:
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None or not (folder / "include/torch").is_dir():
        raise InputError("PyTorch is not installed for this Python; run `pip install torch`")
    version = re.findall(r"__version__ = ['\"]([\w.+]+)", (folder / "version.py").read_text())[0]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        raise InputError(f"PyTorch is {version}; Gemmery needs {_OLDEST[0]}.{_OLDEST[1]} or later")
    return PyTorchInstallation(folder, version)
