"""The module that a layer with a quantised weight becomes."""

from typing import Any

import torch

from ..quantized.formats import PackedWeight


class PackedLinear(torch.nn.Module):  # type: ignore[misc]
    """What a layer with a quantised weight becomes. PyTorch has no product to fall back on."""

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.packed_weight, self.format, (self.out_features, self.in_features))

    weight = packed

    def forward(self, x: Any) -> Any:
        return self.library.linear(x, self.packed, self.bias)

    def extra_repr(self) -> str:
        return f"{self.format}, in_features={self.in_features}, out_features={self.out_features}"
