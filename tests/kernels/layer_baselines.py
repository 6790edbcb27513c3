"""A program that checks what the layers' PyTorch baseline computes, and that it can be timed.

Its arguments are the arch and the verifier.
"""

import sys
from dataclasses import replace
from pathlib import Path

from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.bench.method import Inputs
from gemmery.bench.timer import Timed, interleave
from gemmery.bench.workload import Workload
from gemmery.operations.gemm.baselines.layers import layer_baselines
from layer_sweeps import GATED, LINEAR, operation_of

# PyTorch rounds after each step, so these have at most one step that is not exact.
CASES = [
    (LINEAR, "bf16", ()),
    (LINEAR, "bf16", ("bias", "relu", "residual")),
    (LINEAR, "fp16", ("bias", "gelu")),
    (LINEAR, "bf16", ("gelu_tanh",)),
    (LINEAR, "bf16", ("silu",)),
    (GATED, "bf16", ("relu",)),
]
FP8_CASES = [
    (LINEAR | {"scales": scales, "output": "bf16"}, "fp8", ("bias", "relu"))
    for scales in ("tensor", "rowcol")
]


def check(device, arch, variant, dtype, fusion, is_timed):
    operation = operation_of(variant, arch)
    case = replace(operation.signature.case(dtype, "rcr", 48, 80, 64), fusion=fusion)
    workload = Workload(device, operation, case, Inputs())
    launch = layer_baselines(operation)["nvidia"].launcher(device, case, workload.sets)
    workload.verify(workload.integers, launch)
    if is_timed:
        [measurement] = interleave(workload, [Timed(launch)], rounds=2)
        print(f"{operation.name} {case}: {measurement.latency_ms * 1000:.1f} us", flush=True)
    workload.free()


def main(arch_name, verifier):
    arch = arch_named(arch_name)
    device = open_device(device_for(arch), Path(verifier))
    for case in CASES if arch.kind == "cpu" else CASES + FP8_CASES:
        try:
            check(device, arch, *case, is_timed="relu" in case[2])
        except Exception as error:
            print(f"WRONG {case}: {error!r}", flush=True)
    print("finished", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
