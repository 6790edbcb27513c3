"""A plain Triton matmul with 60 configs, for benchmarks/triton_kernels.py."""

# mypy: ignore-errors
import itertools

import triton
import triton.language as tl

TILES = (64, 64), (64, 128), (128, 64), (128, 128), (128, 256)
CONFIGS = [
    triton.Config({"BM": m, "BN": n, "BK": k}, num_warps=warps, num_stages=stages)
    for (m, n), k, warps, stages in itertools.product(TILES, (32, 64), (4, 8), (2, 3, 4))
]


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul(a, b, c, M, N, K, a_m, a_k, b_k, b_n, c_m, c_n,
           BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):  # fmt: skip
    tiles_m, tiles_n = tl.cdiv(M, BM), tl.cdiv(N, BN)
    tile = tl.program_id(0)
    tile_m, tile_n = tl.swizzle2d(tile // tiles_n, tile % tiles_n, tiles_m, tiles_n, 8)
    rows, columns = tile_m * BM + tl.arange(0, BM), tile_n * BN + tl.arange(0, BN)
    depths = tl.arange(0, BK)
    a += (rows % M)[:, None] * a_m + depths[None, :] * a_k
    b += depths[:, None] * b_k + (columns % N)[None, :] * b_n
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(K, BK)):
        inside = depths < K - step * BK
        total = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), total)
        a += BK * a_k
        b += BK * b_k
    c += rows[:, None] * c_m + columns[None, :] * c_n
    tl.store(c, total, (rows < M)[:, None] & (columns < N)[None, :])
