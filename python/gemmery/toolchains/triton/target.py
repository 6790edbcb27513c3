"""Answers for the target GPU when a kernel's file asks about the GPU while it is imported."""

import importlib
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget

from gemmery.archs import Arch

_PRODUCTS = {"sm_80": "A100", "sm_90a": "H100", "sm_100": "B200"}  # some files test for these
_USUAL_SMS = 128  # an arch does not fix the number


class TargetGpu:
    """Serves as Triton's driver, and as an import hook that adapts `torch.cuda`."""

    def __init__(self, arch: Arch) -> None:
        if arch.kind == "nvidia":
            self.target = GPUTarget("cuda", arch.capabilities[0], 32)
            major, minor = divmod(arch.capabilities[0], 10)
        else:
            self.target = GPUTarget("hip", arch.name, 64)
            major, minor = int(arch.name[3:-2]), int(arch.name[-2])
        self._properties = SimpleNamespace(
            name=f"{arch.kind.upper()} {_PRODUCTS.get(arch.name, arch.name)}",
            gcnArchName=arch.name,
            major=major,
            minor=minor,
            warp_size=self.target.warp_size,
            multi_processor_count=_USUAL_SMS,
            shared_memory_per_block_optin=arch.shared_bytes,
        )
        for_triton = {
            "max_shared_mem": arch.shared_bytes,
            "warpSize": self.target.warp_size,
            "multiprocessor_count": _USUAL_SMS,
        }
        self.utils = SimpleNamespace(get_device_properties=lambda device: for_triton)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return importlib.import_module("torch").device("cuda", 0)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch.cuda" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: ModuleType) -> None:
                execute(module)
                # PyTorch's functions for the name and the capability call the first of these.
                vars(module)["get_device_properties"] = lambda device=None: self._properties
                vars(module)["current_device"] = lambda: 0

            spec.loader.exec_module = execute_and_adapt  # type: ignore[method-assign]
        return spec
