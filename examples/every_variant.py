"""Each variant's call, checked against PyTorch. It needs a GPU with fp8, and this release:

scons sweep=streamed,multi_d,multi_abd,batched,grouped,preshuffle,fp8,elementwise package
"""

import sys
from typing import Any

import torch
from torch.nn.functional import gelu

import gemmery


def normal(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check(name: str, found: Any, expected: Any) -> None:
    error = float((found.float() - expected).norm() / expected.float().norm())
    print(f"{name}: relative error {error:.4f}")
    if not error < 0.01:
        sys.exit(f"{name} is wrong")


def main() -> None:
    lib = gemmery.load(sys.argv[1])
    x, w, bias, d = normal(1024, 512), normal(768, 512), normal(768), normal(1024, 768)
    product = x.float() @ w.float().T

    check("multi-D", lib.fused_gemm(x, w.T, bias, op="BiasGelu"), gelu(product + bias))
    check("multi-ABD", lib.fused_gemm([x, x], [w.T, w.T], d), 4 * product * d)
    check("preshuffled", lib.gemm(x, lib.preshuffle(w.T)), product)
    check("elementwise", lib.elementwise("square", x, out_dtype="fp32"), x.float() ** 2)

    experts, batch = normal(4, 768, 512), x.view(4, 256, 512)
    check("batched", lib.batched_gemm(batch, experts.mT), batch @ experts.mT)

    rows = [100, 0, 900, 24]
    ends = torch.tensor(rows, device="cuda").cumsum(0).int()
    expected = torch.cat([part @ each.T for part, each in zip(x.split(rows), experts, strict=True)])
    check("grouped", lib.grouped_gemm(x, experts.mT, ends), expected)

    fp8 = torch.float8_e4m3fnuz if lib.arch == "gfx942" else torch.float8_e4m3fn
    x8, w8 = x.to(fp8), w.to(fp8)
    by_row, by_column = torch.rand(1024, 1, device="cuda"), torch.rand(1, 768, device="cuda")
    expected = x8.float() @ w8.float().T * by_row * by_column
    check("fp8", lib.scaled_gemm(x8, w8.T, by_row, by_column), expected)

    arriving, producer = torch.full_like(x, torch.nan), torch.cuda.Stream()
    signals, status = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (4, 1))
    producer.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(producer):  # first, or loading its kernels would wait for the GEMM
        for chunk in range(4):
            arriving.view(4, 256, 512)[chunk].copy_(batch[chunk])
            signals[chunk].fill_(1)
    found = lib.streamed_gemm(
        arriving, w.T, signals, status, rows_per_chunk=256, free_multiprocessors=8
    )
    if status.item():
        sys.exit(f"chunk {status.item() - 1} did not arrive in time")
    check("streamed", found, product)


if __name__ == "__main__":
    main()
