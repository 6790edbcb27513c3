"""Counts a model's matrix products. Hooks see its layers, and a dispatch mode sees the rest."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_all_only

from ...pytorch.custom_op import operator, read_recipe
from ...pytorch.gradients import dtype_name, order_of
from ..attention_hooks import LayerCall, observers
from ..chains import chain_of
from ..layer_kind import Recorded
from ..linears import is_plain_linear, product_of
from ..products import Product, computed_in, is_served
from ..projections import MOST_RECORDED_TOKENS, Group, groups_in
from ..registry import RECORDED_OPERATORS, kind_of_layer
from ..steps import Chain, FusedStep
from .attention import add_attention, watch_attention
from .tally import Seen, Tally

aten = torch.ops.aten
# In inference mode these operators arrive whole, and otherwise decomposed into products.
_COMPOSITES = (
    aten.linear,
    aten.matmul,
    aten.einsum,
    aten.tensordot,
    aten.conv2d,
    aten._convolution_mode,
)


def _direction() -> str:
    return "forward" if torch._C._current_graph_task_id() < 0 else "backward"


class _Calls(threading.local):
    """The modules that are being called, outermost first. A backward pass has its own threads."""

    def __init__(self) -> None:
        self.stack: list[tuple[Any, tuple[Any, ...]]] = []


class _Observer(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(self, tally: Tally) -> None:
        super().__init__()
        self._tally, self._calls = tally, _Calls()
        self._names: dict[Any, str] = {}
        self._chains: dict[Any, Chain | None] = {}
        self._groups: dict[Any, list[Group]] = {}

    def entering(self, module: Any, arguments: tuple[Any, ...]) -> None:
        if module not in self._names:
            for name, each in module.named_modules():
                self._names.setdefault(each, name or type(module).__name__)
                watch_attention(each)
        self._calls.stack.append((module, arguments))

    def leaving(self, module: Any, arguments: tuple[Any, ...], result: Any) -> None:
        stack = self._calls.stack
        if stack and stack[-1][0] is module:
            if result is not None and self._is_in_linear():
                self._add_layer(module, arguments[0])
            if result is not None and (record := self._recorder_of_module()):
                self._add_call(record(module, arguments))
            stack.pop()

    def attending(self, module: Any, call: LayerCall) -> None:
        add_attention(self._tally, call, self._names.get(module, ""))

    def _recorder_of_module(self) -> Any:
        """The function that records the innermost module's call as a whole, if it has one."""
        kind = kind_of_layer(self._calls.stack[-1][0]) if self._calls.stack else None
        return kind and kind.record_module

    def _add_call(self, call: Recorded | str | None) -> None:
        if isinstance(call, str):
            self._tally.left_out[call] += 1
        elif call:
            name = self._names[self._calls.stack[-1][0]] if self._calls.stack else ""
            self._tally.add_problem(*call, name)

    def _is_in_linear(self) -> bool:
        module, arguments = self._calls.stack[-1] if self._calls.stack else (None, ())
        return len(arguments) == 1 and is_served(arguments[0]) and is_plain_linear(module)

    def _fused_step(self, linear: Any, x: Any) -> FusedStep | None:
        if len(self._calls.stack) < 2:
            return None
        block, arguments = self._calls.stack[-2]
        if block not in self._chains:
            self._chains[block] = chain_of(block)
        chain = self._chains[block]
        for step in chain.fused if chain and chain.applies(block, arguments) else ():
            is_member = any(block._modules[name] is linear for name in step.linears)
            if is_member and step.suits(block, x, arguments):
                return step
        return None

    def _group(self, linear: Any, x: Any) -> Group | None:
        """The projections that the layer's call is one of, if they are worth joining."""
        if len(self._calls.stack) < 2 or x.shape[:-1].numel() > MOST_RECORDED_TOKENS:
            return None
        block = self._calls.stack[-2][0]
        if block not in self._groups:
            self._groups[block] = [] if self._chains[block] else groups_in(block)
        if block.training and torch.is_grad_enabled():
            return None
        for group in self._groups[block]:
            if linear in group.layers(block) and group.assumptions.hold(block):
                return group if group.suits(block, x) else None
        return None

    def _add_layer(self, linear: Any, x: Any) -> None:
        product: Product = product_of(linear)
        if product.is_packed:
            self._tally.left_out["with packed weights"] += 1
            return
        if step := self._fused_step(linear, x):
            block = self._calls.stack[-2][0]
            if block._modules[step.linears[0]] is not linear:
                return  # The gate stood for the up too.
            product = step.described(block)
        elif group := self._group(linear, x):
            block = self._calls.stack[-2][0]
            if group.layers(block)[0] is not linear:
                return  # The first stood for them all.
            product = group.product(block)
        layer, layout, n, k, *fusion, parts = product
        rows, dtype = x.numel() // max(k, 1), dtype_name(computed_in(x))
        seen = Seen(rows, n, k, dtype, layout, layer, *fusion)  # type: ignore[arg-type]
        seen = seen._replace(parts="+".join(map(str, parts)))
        self._tally.add(seen, self._names[linear], _direction())

    def _add_product(self, a: Any, b: Any, bias: Any = None) -> None:
        if self._is_in_linear() or not (is_served(a) and is_served(b)):
            return
        k, n = b.shape
        layout = f"{order_of(a) if a.dim() == 2 else 'r'}{order_of(b)}r"
        seen = Seen(a.numel() // max(k, 1), n, k, dtype_name(a.dtype), layout)
        if bias is not None and bias.shape == (n,):
            seen = seen._replace(variant="linear", bias=True)
        name = self._names[self._calls.stack[-1][0]] if self._calls.stack else ""
        self._tally.add(seen, name, _direction())

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), named: Any = None
    ) -> Any:
        named, packet = named or {}, getattr(function, "overloadpacket", None)
        # A nested tensor, or one of a subclass, has its own way to run the whole operator.
        if packet in _COMPOSITES and tree_all_only(torch.Tensor, is_served, arguments):
            with self:
                result = function.decompose(*arguments, **named)
            if result is not NotImplemented:
                return result
        result = function(*arguments, **named)
        if self._recorder_of_module():
            return result  # Its own products are part of that call.
        if packet is aten.mm:
            self._add_product(*arguments[:2])
        elif packet is aten.addmm:
            self._add_product(arguments[1], arguments[2], bias=arguments[0])
        elif function is operator and read_recipe(arguments[1]).name == "gemm":
            self._add_product(*arguments[0][:2])
        elif packet in RECORDED_OPERATORS:
            self._add_call(RECORDED_OPERATORS[packet](arguments))
        elif packet in (aten.bmm, aten.baddbmm):
            self._tally.left_out["batched"] += 1
        return result


@contextmanager
def observe() -> Iterator[Tally]:
    """Counts the products that run inside the `with` block."""
    tally = Tally()
    observer = _Observer(tally)
    with ExitStack() as stack:
        # Compiled code would hide its layers.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(register_module_forward_pre_hook(observer.entering))
        stack.enter_context(register_module_forward_hook(observer.leaving, always_call=True))
        stack.enter_context(observer)
        observers.append(observer.attending)
        stack.callback(observers.remove, observer.attending)
        yield tally
