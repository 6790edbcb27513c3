"""Runs linear layers that share an input, such as q, k and v, in one call. Dynamo traces this.

Their block's forward runs as it is written. When it calls the first of the layers, all of them are
computed, and each of the others then finds its result waiting. That holds only until the forward
returns, so a layer that is called from anywhere else computes its own.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..calls.gemm_abi import MOST_PROJECTIONS
from ..pickles import PickledByName
from ..pytorch.repeats import repeat
from ..pytorch.tracing import constant_when_compiling
from .assumptions import Assumptions, has_global_hooks
from .bytecode import calls_on_one_input, forward_code
from .classes import is_ordinary, original_class, running
from .linears import has_usual_shapes, is_plain_linear, layout_with, parameters_of, weight_of
from .packed_layers import PackedLinear
from .products import Product, Router, is_served

# With more tokens a launch costs little beside its work, and each width wants a kernel of its own.
MOST_RECORDED_TOKENS = 64
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_grad_enabled = torch.is_grad_enabled


@dataclass(frozen=True)
class Group:
    """The children of a block that its forward calls, in this order, on the same input."""

    names: tuple[str, ...]
    assumptions: Assumptions

    def layers(self, block: Any) -> list[Any]:
        return [block._modules[name] for name in self.names]

    def product(self, block: Any) -> Product:
        layers = self.layers(block)
        weights = [weight_of(layer) for layer in layers]
        parts = tuple([weight.shape[0] for weight in weights])
        has_bias = any([layer.bias is not None for layer in layers])  # noqa: C419
        layout, k = layout_with(weights[0]), weights[0].shape[1]
        return Product("linear", layout, sum(parts), k, has_bias, parts=parts)

    def is_alike(self, block: Any) -> bool:
        """Whether the layers can be one call."""
        layers = self.layers(block)
        if not all([has_usual_shapes(layer) for layer in layers]):  # noqa: C419
            return False
        kinds = [
            (layout_with(weight_of(each)), weight_of(each).shape[1], _packing_of(each)[1:])
            for each in layers
        ]
        return kinds == kinds[:1] * len(kinds)

    def suits(self, block: Any, x: Any) -> bool:
        """Whether one call gives what the layers would. It has no gradient."""
        if not is_served(x) or not self.is_alike(block):
            return False
        tensors = [x, *[each for layer in self.layers(block) for each in parameters_of(layer)]]
        return not (_is_grad_enabled() and any([each.requires_grad for each in tensors]))  # noqa: C419

    def run(self, block: Any, router: Router, x: Any) -> Any:
        """Every layer's result, or None if each must compute its own."""
        if has_global_hooks() or not self.assumptions.hold(block):
            return None
        modules = block._modules
        tensors: tuple[Any, ...] = ()
        site: tuple[Any, ...] = (router,)
        for name in self.names:
            own = parameters_of(modules[name])
            tensors += own
            site += (len(own), _packing_of(modules[name]))
        first = modules[self.names[0]]
        if type(first) is PackedLinear and first.order_digest:
            x = first.gathered(x)
        return repeat(site, (x, *tensors), self._route, block, router, x)

    def _route(self, block: Any, router: Router, x: Any) -> Any:
        if not self.suits(block, x):
            return None
        layers = self.layers(block)
        weights, biases = [weight_of(each) for each in layers], [each.bias for each in layers]
        if router.operation_for(tuple(self.product(block)), x, *weights, *biases):
            return router.library.projections(x, weights, biases)
        return None


def _packing_of(layer: Any) -> tuple[Any, ...]:
    """What a packed layer's bytes leave unsaid: its N, and then its K, format and order."""
    if type(layer) is not PackedLinear:
        return ()
    return layer.out_features, layer.in_features, layer.format, layer.order_digest


def groups_in(block: Any) -> list[Group]:
    """The groups that the block's forward calls."""
    linears = frozenset(
        name
        for name, child in block._modules.items()
        if isinstance(child, torch.nn.Linear) and is_plain_linear(child)
    )
    if len(linears) < 2 or "forward" in vars(block) or not is_ordinary(block):
        return []
    code, groups = forward_code(block), []
    for names in calls_on_one_input(code, linears) if code else ():
        group = Group(names[:MOST_PROJECTIONS], assumptions := Assumptions(block))
        assumptions.keep(original_class(block), "forward")
        assumptions.keep(F, "linear")
        for name, layer in zip(group.names, group.layers(block), strict=True):
            assumptions.children.append((name, type(layer)))
            assumptions.keep(type(layer), "forward")
            assumptions.keep(original_class(layer), "forward")
        if len(set(group.layers(block))) == len(group.names) and group.is_alike(block):
            groups.append(group)
    return groups


def _version_of(x: Any) -> int:
    """A count of the writes to x, where PyTorch keeps one."""
    return 0 if _is_dynamo_compiling() or x.is_inference() else x._version


class _Forward:
    """One call of a block's forward, with the results that wait for their layers."""

    def __init__(self, runner: "ProjectionsRunner", block: Any) -> None:
        self.runner, self.block = runner, block
        self.waiting: dict[str, tuple[Any, int, Any]] = {}  # each input, its version and the result

    def result_of(self, layer: Any, x: Any) -> Any:
        """The layer's result for x, or None if the layer must compute that alone."""
        modules = self.block._modules
        for name in self.waiting:
            if modules[name] is layer:
                given, version, y = self.waiting.pop(name)
                return y if given is x and version == _version_of(x) else None
        for group in self.runner.groups:
            if modules.get(group.names[0]) is layer:
                results = group.run(self.block, self.runner.router, x)
                if results is None:
                    return None
                version = _version_of(x)
                for index in range(1, len(results)):
                    self.waiting[group.names[index]] = x, version, results[index]
                return results[0]
        return None


@constant_when_compiling
def _bars_side_effects() -> bool:
    """Whether Dynamo is exporting, or is inside an operator such as checkpoint or cond."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    graph = InstructionTranslator.current_tx().output
    return bool(torch.compiler.is_exporting() or not graph.is_root_tracer())


class ProjectionsRunner(PickledByName):
    """Surrounds a block's forward."""

    groups: tuple[Group, ...] = ()  # A copy has none until it is renewed.

    def __init__(self, router: Router, groups: list[Group]) -> None:
        self.router, self.groups = router, tuple(groups)

    def __getstate__(self) -> dict[str, Any]:
        return {"router": self.router}

    def renewed(self, block: Any) -> "ProjectionsRunner":
        """The runner for a copy of the block."""
        return ProjectionsRunner(self.router, groups_in(block))

    def identity(self) -> Hashable:
        # A group's assumptions name its layers.
        return self.router.identity(), *(group.assumptions.identity() for group in self.groups)

    def run(self, block: Any, forward: Any, arguments: Any, named: dict[str, Any]) -> Any:
        if (block.training and _is_grad_enabled()) or (
            _is_dynamo_compiling() and _bars_side_effects()
        ):
            return forward(block, *arguments, **named)
        outer, running.forward = running.forward, _Forward(self, block)
        try:
            return forward(block, *arguments, **named)
        finally:
            running.forward = outer
