"""Triton kernels that scale the rows of a matrix, for test_triton.py."""

import triton
import triton.language as tl
from factors import FACTOR

ON_HOPPER = triton.runtime.driver.active.get_current_target().arch == 90


@triton.autotune(
    [triton.Config({"BLOCK": 64}, num_warps=1), triton.Config({"BLOCK": 128}, num_warps=2)], ["n"]
)
@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def scale(y, x, bias, y_row, x_row, x_column, n, gain, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    row, columns = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else columns < n
    values = tl.load(x + row * x_row + columns * x_column, mask) * gain * FACTOR
    if bias is not None:
        values += tl.load(bias + columns, mask)
    tl.store(y + row * y_row + columns, values, mask)


@triton.heuristics({"BLOCK": lambda args: triton.next_power_of_2(args["x"].shape[1])})
@triton.jit(do_not_specialize=["n"])
def whole_rows(y, x, n, gain, BLOCK: tl.constexpr, ROWS: tl.constexpr = 1):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0) * ROWS * n + columns
    tl.store(y + at, tl.load(x + at, columns < n) * gain * FACTOR, columns < n)


@triton.jit
def by_descriptors(y, x, m, n, gain, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [m, n], [n, 1], [BLOCK, BLOCK])
    target = tl.make_tensor_descriptor(y, [m, n], [n, 1], [BLOCK, BLOCK])
    at = [tl.program_id(1) * BLOCK, tl.program_id(0) * BLOCK]
    target.store(at, source.load(at) * gain * FACTOR)


# Like Triton's tutorials, this file launches a kernel when it is imported.
whole_rows[(1,)](None, None, 0, 1.0)
