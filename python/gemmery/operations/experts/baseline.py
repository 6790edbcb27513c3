"""A mixture of experts from PyTorch's own operators, as transformers computes it by default."""

from typing import Any


def grouped_products(
    x: Any, gate_up: Any, down: Any, ids: Any, weights: Any, gate_up_bias: Any, down_bias: Any,
    transposed: bool,
) -> Any:  # fmt: skip
    """Sorts the slots, and runs two grouped products with SiLU between them."""
    import torch

    experts, order = ids.reshape(-1).sort()
    every = torch.arange(len(gate_up), device=ids.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)

    def product(rows: Any, weight: Any, bias: Any) -> Any:
        result = torch._grouped_mm(rows, weight if transposed else weight.mT, ends)
        return result if bias is None else result + bias[experts]

    gate, up = product(x[order // ids.shape[1]], gate_up, gate_up_bias).chunk(2, -1)
    y = product(torch.nn.functional.silu(gate) * up, down, down_bias)
    y *= weights.reshape(-1)[order, None].to(y.dtype)
    return torch.empty_like(y).index_copy_(0, order, y).view(*ids.shape, -1).sum(1)
