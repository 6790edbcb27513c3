"""Checks that need a process whose HIP runtime is the model. Its memory is the host's."""

import ctypes
import itertools
import mmap
import sys
import threading
import time
from pathlib import Path

import numpy as np

from gemmery.archs import arch_named
from gemmery.authoring import GEMM
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.bench.method import Inputs
from gemmery.bench.workload import Workload
from gemmery.calls.gemm_abi import variant_arguments
from gemmery.runtime.abi import Binary, PlannedCall
from gemmery.runtime.numpy_arrays import view
from support import integers, product

BUILD = Path("build/gfx942")


def baseline():
    device = open_device(device_for(arch_named("gfx942")), BUILD / "verifier.so")
    for layout in GEMM.layouts:
        workload = Workload(device, GEMM, GEMM.signature.case("fp16", layout, 24, 40, 16), Inputs())
        workload.verify(workload.integers, workload.baseline())
    print(len(GEMM.layouts), "layouts")


def against_unmapped_page(values, order, at_end):
    """A copy that touches a page that cannot be read, with NaN in the gaps between its lines."""
    lines = values if order == "r" else values.T
    step = (lines.shape[1] + 8) * lines.itemsize
    size = len(lines) * step - 8 * lines.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    memory[:] = 0xFF
    for page in (0, mmap.PAGESIZE + room):
        address = ctypes.c_void_p(memory.ctypes.data + page)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (room - size if at_end else 0)
    copy = np.ndarray(lines.shape, lines.dtype, memory, start, (step, lines.itemsize))
    copy[:] = lines
    return copy if order == "r" else copy.T


def edges():
    """Every side is ragged but aligned, so the kernels read these operands and not a copy."""
    paths = list(BUILD.glob("kernels/*.so"))
    # K is less than a step, or it has a partial step, which a split may leave alone in its block.
    depths = ((8, 1), (104, 1), (104, 2))
    for path, (k, split_k), at_end in itertools.product(paths, depths, (False, True)):
        _, dtype, layout, _ = path.stem.split("_", 3)
        a = against_unmapped_page(integers((24, k), dtype), layout[0], at_end)
        b = against_unmapped_page(integers((k, 40), dtype, 1), layout[1], at_end)
        c = against_unmapped_page(integers((24, 40), dtype), "r", at_end)
        a[0, 0] = np.inf  # a load beyond K may find this, and it must spoil only its own row
        views = [view("", each, a) for each in (a, b, c)]
        call = PlannedCall(Binary(str(path)), views, options=f"split_k={split_k}")
        workspace = np.empty(call.choice.workspace_bytes, np.uint8)
        call.run([each.address for each in views], 0, workspace.ctypes.data)
        assert np.array_equal(c[1:], product(a[1:], b)), (path.stem, k, split_k)
    print(len(paths), "libraries")


def streamed():
    source, b = integers((250, 64)), integers((64, 64), seed=1).T
    a, c = np.full_like(source, np.nan), np.empty_like(source)
    signals, status = np.zeros(4, np.int32), np.zeros(1, np.int32)
    views = [view("", each, a) for each in (a, b, c)]

    def multiply(**arguments):
        arguments = variant_arguments(
            chunk_signals=signals.ctypes.data, status=status.ctypes.data, tiles_per_chunk_m=1,
            num_chunks=4, free_multiprocessors=2, **arguments,
        )  # fmt: skip
        binary = Binary(str(*BUILD.glob("kernels/*.so")))
        PlannedCall(binary, views, arguments, operation="gemm_streamed").run(
            [v.address for v in views], 0, 0
        )

    def produce():
        for chunk in (1, 3, 0, 2):
            time.sleep(0.05)
            a[chunk * 64 :][:64] = source[chunk * 64 :][:64]
            signals[chunk] = 7

    threading.Thread(target=produce).start()
    multiply(tile_idx_pivot_m=3, timeout_ms=100_000)
    print("right," if np.array_equal(c, product(source, b)) else "wrong,", "status", *status)
    signals[[0, 2]] = 0
    for pivot in (1, 7):
        multiply(tile_idx_pivot_m=pivot, timeout_ms=1)
        print("status", *status)


{"baseline": baseline, "edges": edges, "streamed": streamed}[sys.argv[1]]()
