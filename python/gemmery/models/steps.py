"""The steps of a block, such as an MLP. Each step takes the previous one's result.

A fused step stands for several of the block's children. It calls them one by one wherever fusing
would not pay. Dynamo traces this.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..calls.quantized import merged_rows_unit
from ..pytorch.repeats import repeat
from .assumptions import Assumptions, identity_of
from .linears import has_usual_shapes, layout_with, parameters_of, trained_by_pytorch, weight_of
from .packed_layers import PackedLinear
from .products import SERVED_TYPES, Product, Router, is_served

_is_grad_enabled = torch.is_grad_enabled


@dataclass(frozen=True)
class Step:
    """A call of one child, or of a function, or of nothing."""

    child: str = ""
    function: Callable[[Any], Any] | None = None
    is_bypassed: bool = False  # The child has no hooks, so calling its forward is enough.

    def identity(self) -> Hashable:
        return self.child, identity_of(self.function), self.is_bypassed

    def run(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        if self.child:
            child = block._modules[self.child]
            return child.forward(x) if self.is_bypassed else child(x)
        return x if self.function is None else self.function(x)


@dataclass(frozen=True)
class FusedStep:
    """activation(linear(x)), linear(x) + a residual, or activation(gate(x)) * up(x)."""

    linears: tuple[str, ...]  # one; or the gate and the up
    after: Step  # the activation, or the dropout that precedes a residual
    activation: str = "none"
    is_gated: bool = False  # With one linear, its two halves are the gate and the up.
    residual: int | None = None  # its position among the block's arguments
    is_residual_first: bool = False  # A sum has the memory layout of its first term.
    kind: str = ""  # Steps of one kind make the same launch for tensors of the same geometry.

    def identity(self) -> Hashable:
        return replace(self, after=Step()), self.after.identity()

    def product(self, block: Any) -> tuple[Any, ...]:
        """The fields of the step's Product, as a plain tuple, which is quicker to make."""
        first = block._modules[self.linears[0]]
        weight = weight_of(first)
        n, k = weight.shape
        return (
            "gated" if self.is_gated else "linear",
            layout_with(weight),
            n // 2 if self.is_gated and len(self.linears) == 1 else n,
            k,
            first.bias is not None,
            self.activation,
            self.residual is not None,
        )

    def described(self, block: Any) -> Product:
        return Product(*self.product(block))

    def suits(self, block: Any, x: Any, arguments: tuple[Any, ...]) -> bool:
        """Whether one fused call gives what the children would, at no more cost."""
        if not is_served(x):
            return False
        children = [block._modules[name] for name in self.linears]
        if not all([has_usual_shapes(child) for child in children]):  # noqa: C419
            return False
        if self.is_gated:
            gate, up = children[0], children[-1]
            if gate.bias is not None or up.bias is not None:
                return False
            if type(gate) is PackedLinear and gate.order_digest != up.order_digest:
                return False
            shape = weight_of(gate).shape
            unit = merged_rows_unit() if type(gate) is PackedLinear else 2
            if shape != weight_of(up).shape or (len(children) == 1 and shape[0] % unit):
                return False
        if self.residual is None:
            # The backward pass needs the pre-activation, which a fused call does not keep.
            return not torch.is_grad_enabled() or not (
                x.requires_grad or any([p.requires_grad for c in children for p in c.parameters()])  # noqa: C419
            )
        residual = arguments[self.residual]
        shape = (*x.shape[:-1], weight_of(children[0]).shape[0])
        if not is_served(residual) or residual.shape != shape:
            return False
        return not self.is_residual_first or residual.is_contiguous()

    def run(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        modules, residual = block._modules, self.residual
        first = modules[self.linears[0]]
        tensors = (x,) + parameters_of(first)  # noqa: RUF005 (Unpacking builds a list first.)
        dropout = None if residual is None else modules.get(self.after.child)
        drops = dropout is not None and dropout.training and dropout.p > 0
        if _is_grad_enabled() and (y := trained_by_pytorch(router, first, tensors)) is not None:
            if residual is None or drops or self.is_residual_first:
                return self._finish_unfused(block, router, x, y, arguments)
            return y + arguments[residual]
        if residual is not None:
            tensors += (arguments[residual],)
        elif len(self.linears) == 2:
            tensors += parameters_of(modules[self.linears[1]])
        packing, given = None, x
        if type(first) is PackedLinear:
            is_same_order = first.order_digest == modules[self.linears[-1]].order_digest
            packing = (first.format, first.out_features, first.in_features, is_same_order)
            if first.order_digest and is_same_order:
                given = first.gathered(x)
                tensors = (given, *tensors[1:])
        site = (router, self.kind, packing)
        y = None if drops else repeat(site, tensors, self._route, block, router, given, arguments)
        return self._finish_unfused(block, router, x, first(x), arguments) if y is None else y

    def _route(self, block: Any, router: Router, x: Any, arguments: tuple[Any, ...]) -> Any:
        """Makes the fused call, or returns None if the children must run instead."""
        if not self.suits(block, x, arguments):
            return None
        first, last = block._modules[self.linears[0]], block._modules[self.linears[-1]]
        weight, activation = weight_of(first), self.activation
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

    def _finish_unfused(
        self, block: Any, router: Router, x: Any, y: Any, arguments: tuple[Any, ...]
    ) -> Any:
        """Runs the rest of the step unfused. `y` is the first linear's result for `x`."""
        if not self.is_gated:
            y = self.after.run(block, router, y, arguments)
            if self.residual is None:
                return y
            residual = arguments[self.residual]
            return residual + y if self.is_residual_first else y + residual
        if len(self.linears) == 1:
            gate, up = y.chunk(2, dim=-1)
            return self.after.run(block, router, gate, arguments) * up
        return self.after.run(block, router, y, arguments) * block._modules[self.linears[1]](x)


@dataclass(frozen=True)
class Chain:
    """A block's whole forward, as steps applied to its first argument."""

    steps: tuple[Step | FusedStep, ...]
    arguments: int
    assumptions: Assumptions

    @property
    def fused(self) -> list[FusedStep]:
        return [step for step in self.steps if isinstance(step, FusedStep)]

    def identity(self) -> Hashable:
        steps = tuple(step.identity() for step in self.steps)
        return steps, self.arguments, self.assumptions.identity()

    def applies(self, block: Any, arguments: tuple[Any, ...]) -> bool:
        for each in arguments:
            if type(each) not in SERVED_TYPES:
                return False
        return len(arguments) == self.arguments and self.assumptions.hold(block)
