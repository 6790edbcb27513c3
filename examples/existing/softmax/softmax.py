"""A softmax over rows of any width, which reads each row twice."""

import numpy as np
import triton
import triton.language as tl


@triton.jit
def load_block(row, columns, width, WHOLE: tl.constexpr):
    if WHOLE:
        values = tl.load(row + columns)
    else:
        values = tl.load(row + columns, columns < width, float("-inf"))
    return values.to(tl.float32)


@triton.autotune(
    [triton.Config({"BLOCK": 256 * warps}, num_warps=warps) for warps in (2, 4, 8, 16)],
    key=["width"],
)
@triton.heuristics({"WHOLE": lambda args: args["width"] % args["BLOCK"] == 0})
@triton.jit
def softmax(y, x, y_stride, x_stride, width, BLOCK: tl.constexpr, WHOLE: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x += row * x_stride
    y += row * y_stride
    largest, total = float("-inf"), 0.0
    for start in range(0, width, BLOCK):
        values = load_block(x, start + tl.arange(0, BLOCK), width, WHOLE)
        so_far = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - so_far) + tl.sum(tl.exp(values - so_far))
        largest = so_far
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        values = tl.exp(load_block(x, columns, width, WHOLE) - largest) / total
        tl.store(y + columns, values, columns < width)


def reference(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)
