"""The steps of a block, such as an MLP. Each takes the value that the last one gave.

A fused step stands for several of the block's children. It calls them one by one, as the block
would have, wherever fusing could be noticed or would not pay. Dynamo traces this.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as all_modules

from ..quantized.formats import TILE_ROWS
from ..torch_gradients import ACTIVATE
from ..torch_repeats import repeat
from .linears import PackedLinear, layout_with, parameters_of, trained_by_pytorch, weight_of
from .products import Product, Router, is_served


def _has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
    )


def _drops(dropout: Any) -> bool:
    return dropout is not None and dropout.training and dropout.p > 0


@dataclass(frozen=True)
class Step:
    """A call of one child, or of an activation that is a function."""

    child: str = ""
    activation: str = "none"

    def run(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        return block._modules[self.child](x) if self.child else ACTIVATE[self.activation](x)


@dataclass(frozen=True)
class FusedStep:
    """activation(linear(x)), linear(x) + a residual, or activation(gate(x)) * up(x)."""

    linears: tuple[str, ...]  # one; or the gate and the up
    after: Step  # the activation, or the dropout that precedes a residual
    classes: tuple[tuple[str, type], ...]  # of the children that it stands for
    is_gated: bool = False  # With one linear, its two halves are the gate and the up.
    residual: int | None = None  # its position among the block's arguments

    def product(self, block: Any) -> tuple[Any, ...]:
        """The fields of a Product, which is slower to make."""
        first = block._modules[self.linears[0]]
        weight = weight_of(first)
        n, k = weight.shape
        return (
            "gated" if self.is_gated else "linear",
            layout_with(weight),
            n // 2 if self.is_gated and len(self.linears) == 1 else n,
            k,
            first.bias is not None,
            self.after.activation,
            self.residual is not None,
        )

    def described(self, block: Any) -> Product:
        return Product(*self.product(block))

    def suits(self, block: Any, x: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether one fused call gives what the children would, at no more cost."""
        if not is_served(x):
            return False
        children = [block._modules[name] for name in self.linears]
        if self.is_gated and len(children) == 1 and type(children[0]) is PackedLinear:  # noqa: SIM102
            if children[0].out_features % (2 * TILE_ROWS):  # Its halves do not start on a tile.
                return False
        if self.residual is None:
            # The backward pass needs the sums, which a fused activation does not keep.
            return not torch.is_grad_enabled() or not (
                x.requires_grad or any([p.requires_grad for c in children for p in c.parameters()])  # noqa: C419
            )
        residual = arguments[self.residual]
        shape = (*x.shape[:-1], weight_of(children[0]).shape[0])
        return is_served(residual) and residual.shape == shape

    def run(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        first = block._modules[self.linears[0]]
        if not self._is_unchanged(block):
            return self._finish_apart(block, router, x, first(x), arguments)
        tensors = (x, *parameters_of(first))
        drops = self.residual is not None and _drops(block._modules.get(self.after.child))
        if (y := trained_by_pytorch(router, first, tensors)) is not None:
            if self.residual is None or drops:
                return self._finish_apart(block, router, x, y, arguments)
            return y + arguments[self.residual]
        if self.residual is not None:
            tensors += (arguments[self.residual],)
        elif len(self.linears) == 2:
            tensors += parameters_of(block._modules[self.linears[1]])
        packing = first.packed[1:] if type(first) is PackedLinear else None
        site = (router, type(first), packing, self.is_gated, self.after.activation, self.residual)
        y = None if drops else repeat(site, tensors, self._route, block, router, x, arguments)
        return self._finish_apart(block, router, x, first(x), arguments) if y is None else y

    def _route(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        """Gives None where the children are to run."""
        if not self.suits(block, x, arguments):
            return None
        first, last = block._modules[self.linears[0]], block._modules[self.linears[-1]]
        weight, activation = weight_of(first), self.after.activation
        if self.is_gated:
            up = None if len(self.linears) == 1 else weight_of(last)
            if router.operation_for(self.product(block), x, weight, up):
                return router.library.gated_linear(x, weight, up, activation)
        else:
            residual = None if self.residual is None else arguments[self.residual]
            if not router.operation_for(self.product(block), x, weight, first.bias, residual):
                return None
            if residual is not None and torch.compiler.is_dynamo_compiling():
                # The compiler fuses the sum into the norm that follows, where it costs less.
                return router.library.linear(x, weight, first.bias, activation) + residual
            return router.library.linear(x, weight, first.bias, activation, residual)
        return None

    def _is_unchanged(self, block: Any) -> bool:
        """An adapter such as LoRA replaces a child, and a hook expects a call."""
        for name, cls in self.classes:
            child = block._modules[name]
            if not isinstance(child, cls) or _has_hooks(child) or "forward" in child.__dict__:
                return False
            if type(child) is not cls and type(child).__name__ != cls.__name__:
                return False
        return True

    def _finish_apart(
        self, block: Any, router: Router, x: Any, y: Any, arguments: tuple[Any, ...]
    ) -> Any:
        """`y` is what the first linear made of `x`."""
        if not self.is_gated:
            y = self.after.run(block, router, y, arguments)
            return y if self.residual is None else y + arguments[self.residual]
        if len(self.linears) == 1:
            gate, up = y.chunk(2, dim=-1)
            return self.after.run(block, router, gate, arguments) * up
        return self.after.run(block, router, y, arguments) * block._modules[self.linears[1]](x)


@dataclass(frozen=True)
class Chain:
    """All that a block's forward does to its first argument."""

    steps: tuple[Step | FusedStep, ...]
    arguments: int
    children: int

    @property
    def fused(self) -> list[FusedStep]:
        return [step for step in self.steps if isinstance(step, FusedStep)]

    def applies(self, block: Any, arguments: tuple[Any, ...]) -> bool:
        if len(arguments) != self.arguments or len(block._modules) != self.children:
            return False
        return all([isinstance(each, torch.Tensor) for each in arguments])  # noqa: C419


class BlockRunner:
    def __init__(self, router: Router, chain: Chain) -> None:
        self.router, self.chain = router, chain

    def run(self, block: Any, *arguments: Any) -> Any:
        """Gives None where the block's own forward is to run."""
        if not self.chain.applies(block, arguments):
            return None
        x = arguments[0]
        for step in self.chain.steps:
            x = step.run(block, self.router, x, arguments)
        return x
