"""Attaches a runner to each of a model's modules that the release can serve."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ..pytorch.coverage import REACH
from ..pytorch.gradients import DTYPE_NAMES
from ..runtime.errors import DeviceError
from ..runtime.release import Release
from . import conv
from .attention import AttentionRunner, has_attention, head_dim_of, is_attention
from .blocks import BlockRunner
from .bytecode import compares_types, forward_code
from .chains import chain_of
from .classes import RUNNERS, accelerated_class, original_class
from .experts import install_experts, is_experts
from .linears import (
    LEAST_TRAINED_FLOPS,
    LinearRunner,
    is_linear,
    obstacle_in,
    product_of,
)
from .masks import hook_generation, unhook_generation
from .packed_layers import PackedLinear, activation_like, needs_packing
from .products import Product, Route, Router, part_on, route_in
from .projections import ProjectionsRunner, groups_in
from .summary import EVERY_COUNT, LayerUse, Summary

_TESTS_TYPES = "a forward tests exact types with `is`"


def _detach(module: Any) -> None:
    unhook_generation(module)
    if type(module) is PackedLinear:
        module.is_projection = False
    if any([vars(module).pop(name, None) is not None for name in RUNNERS]):  # noqa: C419
        module.__class__ = original_class(module)


def _tested_by_type(model: Any) -> set[Any]:
    """The modules inside any module whose forward could tell a class from its subclass."""
    found: set[Any] = set()
    for module in model.modules():
        code = forward_code(module)
        if code is not None and compares_types(code):
            found.update(module.modules())
    return found


def _reason_for(route: Route) -> str:
    """Why PyTorch runs the values of M that the route leaves out."""
    if not route.operation:
        return "the release has no such kernel"
    if route.rows == EVERY_COUNT:
        return ""
    if not route.spans:
        return "the release was not tuned on it"
    slower = [each for each in route.spans if each.speedup is not None and not each.is_won]
    lost = ", ".join(f"M = {each.tuned} ({each.speedup:.2f}x)" for each in slower)
    alone = ", ".join(f"M = {each.tuned}" for each in route.spans if each.speedup is None)
    reasons = (
        lost and f"the release was slower at {lost}",
        alone and f"no baseline ran at {alone}",
        f"no M within a factor of {REACH} was tuned",
    )
    return "; or ".join(filter(None, reasons))


def _use(router: Router, name: str, product: Product, weight: Any) -> LayerUse:
    sizes = ":".join((f"Mx{product.n}x{product.k}", *product.fusion))
    text = f"{product.layer} {product.layout} {sizes}"
    return _entry(
        router,
        name,
        text,
        weight,
        lambda part, dtype: route_in(part, product, dtype, router.everywhere),
    )


def _entry(
    router: Router, name: str, text: str, weight: Any, route: Callable[[Release, str], Route]
) -> LayerUse:
    """A layer's entry in the summary. An fp32 weight gets the best dtype under autocast."""
    own = DTYPE_NAMES.get(weight.dtype, str(weight.dtype).removeprefix("torch."))
    try:
        part = part_on(router.library, weight.device)
    except DeviceError:
        reason = f"it is on {weight.device}, and the release is for {router.library.arch}"
        return LayerUse(name, f"{own} {text}", (), reason)
    dtypes = [own, *DTYPE_NAMES.values()] if own == "float32" else [own]
    routes = {dtype: route(part, dtype) for dtype in dtypes}
    dtype = max(routes, key=lambda each: (bool(routes[each].rows), bool(routes[each].operation)))
    described = f"{dtype} {text}{'' if dtype == own else ', under autocast alone'}"
    return LayerUse(name, described, routes[dtype].rows, _reason_for(routes[dtype]))


def _install_projections(block: Any, router: Router) -> Iterator[tuple[Any, Product]]:
    """Joins the block's layers that share an input. Yields each of those with the joint product."""
    groups = [group for group in groups_in(block) if router.could_run(group.product(block))]
    for group in groups:
        for layer in group.layers(block):
            if type(layer) is PackedLinear:
                layer.is_projection = True
            else:
                layer.__class__ = accelerated_class(original_class(layer))
                layer._gemmery = LinearRunner(router, layer)
                layer._gemmery.is_projection = True
            yield layer, group.product(block)
    if groups:
        block.__class__ = accelerated_class(original_class(block))
        names = [group.names for group in groups]
        renewed = [group for group in groups_in(block) if group.names in names]  # with new classes
        block._gemmery_projections = ProjectionsRunner(router, renewed)


def _install_conv(router: Router, name: str, module: Any, is_tested: bool) -> LayerUse:
    if obstacle := _TESTS_TYPES if is_tested else conv.obstacle_in(module):
        return LayerUse(name, type(module).__name__, (), obstacle)
    if conv.could_run(router, module):
        module.__class__ = accelerated_class(original_class(module))
        module._gemmery = conv.ConvRunner(router)
    layer = conv.layer_of(module)
    use = _entry(
        router,
        name,
        str(layer),
        module.weight,
        lambda part, dtype: conv.route_in(part, layer, dtype, router.everywhere),
    )
    obstacle = conv.format_obstacle(router, module.weight)
    return replace(use, rows=(), reason=obstacle) if use.rows and obstacle else use


def _share_runners(model: Any) -> None:
    """Gives blocks that are alike one runner, whose state compiled code then checks only once."""
    distinct: dict[tuple[Any, str], list[Any]] = defaultdict(list)
    for module, name in itertools.product(model.modules(), RUNNERS):
        if isinstance(runner := vars(module).get(name), BlockRunner | ProjectionsRunner):
            known = distinct[type(module), name]
            vars(module)[name] = same = next(filter(runner.is_same_as, known), runner)
            known += [runner] * (same is runner)


def _install_in(model: Any, router: Router, declined: dict[str, None]) -> Iterator[LayerUse]:
    fused: dict[Any, LayerUse] = {}  # by linear
    serves_attention = has_attention(router.library)
    like, tested = activation_like(model), _tested_by_type(model)
    for module in model.modules():  # A block's chain notes the classes of its linear layers.
        is_plain = is_linear(module) and not obstacle_in(module) and module not in tested
        if is_plain and router.could_run(product_of(module)):
            module.__class__ = accelerated_class(original_class(module))
            module._gemmery = LinearRunner(router, module)

    def use(name: str, product: Product, linear: Any) -> LayerUse:
        return _use(router, name, product, like if type(linear) is PackedLinear else linear.weight)

    joined: dict[Any, Product] = {}  # by linear
    for module in model.modules():
        if module not in tested and not chain_of(module):
            joined.update(_install_projections(module, router))

    for name, module in model.named_modules():
        if module in joined and (together := use(name, joined[module], module)).rows:
            fused[module] = together
        if serves_attention and is_attention(module):
            runner = AttentionRunner(router, module, declined)
            if head_dim_of(module):  # Otherwise the summary could not say who runs it.
                module._gemmery = runner
            yield runner.use(name, module, like)
        elif isinstance(module, torch.nn.Conv2d) and conv.has_conv(router.library):
            yield _install_conv(router, name, module, module in tested)
        elif is_experts(module):
            yield install_experts(router, name, module)
        elif type(module) is PackedLinear:
            module.library = router.library
            is_fused = module in fused and fused[module].rows
            if is_fused:
                yield replace(fused[module], reason="")
            if not is_fused or module in joined:
                yield use(name, product_of(module), module)
        elif not is_linear(module):
            chain = None if module in tested else chain_of(module)
            steps = chain.fused if chain else []
            if any(router.could_run(step.described(module)) for step in steps):
                module.__class__ = accelerated_class(original_class(module))
                module._gemmery = BlockRunner(router, chain_of(module))  # with the new class
            for step in steps:
                product = step.described(module)
                for child in step.linears:
                    linear = module._modules[child]
                    fused[linear] = use(f"{name}.{child}".lstrip("."), product, linear)
        elif module in tested:
            yield LayerUse(name, type(module).__name__, (), _TESTS_TYPES)
        elif obstacle := obstacle_in(module):
            yield LayerUse(name, type(module).__name__, (), obstacle)
        else:
            # Where a fused layer is not run as one, its linears still may be.
            alone = use(name, product_of(module), module)
            if module in fused:
                yield fused[module]
            if module not in fused or alone.rows:
                yield alone


def install(
    model: Any, library: Any, everywhere: bool, quantize: str | None, config: Any
) -> Summary:
    """Puts the library into the model, in place of any earlier one."""
    packing = None
    if quantize is not None or any(map(needs_packing, model.modules())):
        from .packer import pack_layers  # A wheel with no quantised kernels lacks it.

        packing = pack_layers(model, library, quantize, config)
    for module in model.modules():
        _detach(module)
    if packing:
        packing.apply()
    not_rounded = packing.not_rounded if packing else {}
    declined: dict[str, None] = {}
    layers = tuple(
        replace(use, product=f"{use.product}, not rounded since {not_rounded[use.name]}")
        if use.name in not_rounded
        else use
        for use in _install_in(model, Router(library, everywhere), declined)
    )
    _share_runners(model)
    # A summary that is kept must not keep the model's memory.
    changed = weakref.WeakSet(module for module in model.modules() if vars(module).keys() & RUNNERS)
    if has_attention(library):
        changed |= filter(hook_generation, model.modules())

    def undo() -> None:
        if packing:
            packing.undo()  # This may refuse, so it goes first.
        for module in changed:
            _detach(module)

    least, note = LEAST_TRAINED_FLOPS.get(activation_like(model).device.type), ""
    if least and model.training and not everywhere:
        note = f"PyTorch also runs eager calls below {least / 1e9:g} GFLOP that need a gradient."
    return Summary(layers, undo, note, declined)
