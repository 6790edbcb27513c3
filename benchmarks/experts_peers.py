"""Other libraries' mixtures of experts, for experts.py.

vLLM need not be installed. Its kernel, its tuned configs and its copy of `triton_kernels` are read
from the unpacked wheel of vLLM 0.26.
"""

import ast
import functools
import importlib
import json
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from gemmery.operations.experts.baseline import grouped_products

FUSED_MOE = "model_executor/layers/fused_moe"
NEEDED = (
    "write_zeros_to_output", "fused_moe_kernel", "invoke_fused_moe_triton_kernel",
    "get_default_config",
)  # fmt: skip
_scratch = tempfile.TemporaryDirectory()  # Triton reads a kernel's source from its file.


class Layer(NamedTuple):
    gate_up: torch.Tensor
    down: torch.Tensor
    top_k: int


class Route(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor
    logits: torch.Tensor


@functools.cache
def _fused_moe(vllm: Path) -> Any:
    """A module of the few functions that run the kernel. The whole file would import all vLLM."""
    torch.ops.load_library(vllm / "_moe_C_stable_libtorch.abi3.so")
    tree = ast.parse((vllm / FUSED_MOE / "fused_moe.py").read_text())
    kept = [ast.unparse(node) for node in tree.body if getattr(node, "name", None) in NEEDED]
    imports = "from typing import Any\nimport torch, triton, triton.language as tl"
    Path(_scratch.name, "vllm_kernel.py").write_text("\n\n".join([imports, *kept]))
    sys.path[:0] = [_scratch.name, str(vllm / "third_party")]
    module: Any = importlib.import_module("vllm_kernel")
    module.envs = SimpleNamespace(VLLM_BATCH_INVARIANT=False)
    module.current_platform = SimpleNamespace(is_rocm=lambda: False)
    return module


@triton.jit  # type: ignore[untyped-decorator]
def _silu_and_multiply(both, out, width: tl.constexpr, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    gates = both + 2 * row * width + columns
    gate = tl.load(gates, columns < width).to(tl.float32)
    up = tl.load(gates + width, columns < width).to(tl.float32)
    tl.store(out + row * width + columns, tl.sigmoid(gate) * gate * up, columns < width)


def _blocks_of(ids: torch.Tensor, experts: int, rows: int) -> list[Any]:
    """vLLM's sorted slots, each block's expert, and the padded count. It sorts no sparse route."""
    slots = ids.numel()
    if 4 * slots <= experts:
        return [None, ids.view(-1), ids.new_full((1,), slots * rows)]
    padded = slots + experts * (rows - 1)
    padded = min(padded, slots * rows) if slots < experts else padded
    blocks = [ids.new_empty(count) for count in (padded, triton.cdiv(padded, rows), 1)]
    torch.ops._moe_C.moe_align_block_size(ids, experts, rows, *blocks, None)
    return blocks


def _with_vllm(
    module: Any, config: Mapping[str, int], layer: Layer, x: torch.Tensor, route: Route
) -> torch.Tensor:
    (experts, hidden, width), slots = layer.down.shape, route.ids.shape
    blocks = _blocks_of(route.ids, experts, config["BLOCK_SIZE_M"])

    def product(rows: torch.Tensor, weight: torch.Tensor, is_last: bool) -> torch.Tensor:
        result = x.new_empty((*slots, weight.shape[1]))
        module.invoke_fused_moe_triton_kernel(
            rows, weight, result, None, None, route.weights, *blocks, is_last,
            1 if is_last else layer.top_k, config, tl.bfloat16, *[False] * 5,
        )  # fmt: skip
        return result

    gated, out = x.new_empty((slots.numel(), width)), x.new_empty((len(x), hidden))
    both = product(x, layer.gate_up, False)
    _silu_and_multiply[len(gated), triton.cdiv(width, 1024)](both, gated, width, 1024)
    torch.ops._moe_C.moe_sum(product(gated, layer.down, True), out, None, None)
    return out


def _with_matmul_ogs(layer: Layer, x: torch.Tensor, route: Route) -> Any:
    """It also picks the experts, and its fused activation is gpt-oss's."""
    ogs, routing, swiglu = (
        importlib.import_module(f"triton_kernels.{name}")
        for name in ("matmul_ogs", "routing", "swiglu")
    )
    routed, gather, scatter = routing.routing(route.logits, layer.top_k)
    function = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    fused = ogs.FusedActivation(function, (1.702, 7.0), 2)
    gated = ogs.matmul_ogs(
        x, layer.gate_up.mT, None, routed, gather_indx=gather, fused_activation=fused
    )
    return ogs.matmul_ogs(
        gated, layer.down.mT, None, routed, scatter_indx=scatter, gammas=routed.gate_scal
    )


def _with_pytorch(layer: Layer, x: torch.Tensor, route: Route) -> Any:
    return grouped_products(x, *layer[:2], *route[:2], None, None, transposed=False)


def peers_of(layer: Layer, tokens: int, vllm: Path | None) -> dict[str, Callable[..., Any]]:
    """Each peer, as a function of the tokens and their route."""
    peers: dict[str, Callable[..., Any]] = {"PyTorch": functools.partial(_with_pytorch, layer)}
    if vllm is None:
        return peers
    module, (experts, hidden, width) = _fused_moe(vllm), layer.down.shape
    configs = {"vLLM": module.get_default_config(tokens, experts, width, hidden, layer.top_k, None)}
    pattern = f"configs/E={experts},N={width},device_name=NVIDIA_H[12]00*.json"
    for path in sorted(p for p in (vllm / FUSED_MOE).glob(pattern) if "dtype" not in p.name)[:1]:
        table = {int(key): x for key, x in json.loads(path.read_text()).items() if key.isdigit()}
        configs["tuned"] = table[min(table, key=lambda key: abs(key - tokens))]
    peers |= {n: functools.partial(_with_vllm, module, c, layer) for n, c in configs.items()}
    return peers | {"matmul_ogs": functools.partial(_with_matmul_ogs, layer)}
