"""The models that are stored. A saved model names these classes, so each archive has a copy."""

import torch
import torch.nn.functional as F
from torch import nn

FORMATS = ("int4_g128", "int4_g64", "int4_g32", "int8", "fp8", "mxfp4", "nvfp4")
WIDTH, INNER = 128, 32


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, INNER, False), nn.Linear(WIDTH, INNER, False)
        self.down = nn.Linear(INNER, WIDTH, False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = nn.Linear(INNER, WIDTH), nn.Dropout()

    def forward(self, x, skipped):
        return self.dropout(self.dense(x)) + skipped


class Network(nn.Module):
    """Each pattern that `accelerate` fuses, and a layer that stands alone."""

    def __init__(self):
        super().__init__()
        self.gated, self.residual = Gated(), Residual()
        self.activated = nn.Sequential(nn.Linear(WIDTH, INNER), nn.GELU())
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, x):
        return self.head(self.residual(self.activated(self.gated(x)), x))


class Attention(nn.Module):
    """Causal attention that finds its function as the modules of transformers do."""

    head_dim, is_causal = 64, True

    def forward(self, x):
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        heads = x.view(1, -1, WIDTH // self.head_dim, self.head_dim).transpose(1, 2)
        return ALL_ATTENTION_FUNCTIONS["sdpa"](self, heads, heads, heads, None)[0]


def one_layer():
    return nn.Sequential(nn.Linear(WIDTH, 8))


def filled(model, seed=0):
    """The model in bf16, with weights from a few values so that its file compresses well."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(torch.randint(-3, 4, parameter.shape, generator=generator) / 16)
    return model.to(torch.bfloat16).eval().requires_grad_(False)
