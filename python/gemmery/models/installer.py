"""Attaches a runner to each of a model's modules that the release can serve."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .attention import AttentionRunner, has_attention, head_dim_of, is_attention
from .blocks import BlockRunner
from .bytecode import compares_types, forward_code
from .chains import chain_of
from .classes import attach, original_class
from .entries import entry_for
from .generation import hook_generation, unhook_generation
from .linears import (
    LEAST_TRAINED_FLOPS,
    LinearRunner,
    is_linear,
    obstacle_in,
    product_of,
)
from .packed_layers import PackedLinear, activation_like, needs_packing
from .products import Product, Router, route_in
from .projections import ProjectionsRunner, groups_in
from .registry import kind_of_layer
from .sharing import KEY, RUNNERS, share
from .summary import LayerUse, Summary

_TESTS_TYPES = "a forward tests exact types with `is`"


def _detach(module: Any) -> None:
    unhook_generation(module)
    vars(module).pop(KEY, None)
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


def _use(router: Router, name: str, product: Product, weight: Any) -> LayerUse:
    sizes = ":".join((f"Mx{product.n}x{product.k}", *product.fusion))
    text = f"{product.layer} {product.layout} {sizes}"
    return entry_for(
        router,
        name,
        text,
        weight,
        lambda part, dtype: route_in(part, product, dtype, router.everywhere),
    )


def _install_projections(block: Any, router: Router) -> Iterator[tuple[Any, Product]]:
    """Joins the block's layers that share an input. Yields each of those with the joint product."""
    groups = [group for group in groups_in(block) if router.could_run(group.product(block))]
    for group in groups:
        for layer in group.layers(block):
            if type(layer) is not PackedLinear:
                attach(layer, LinearRunner(router, layer, is_projection=True))
            yield layer, group.product(block)
    if groups:
        attach(block, None, "_gemmery_projections")
        names = [group.names for group in groups]
        renewed = [group for group in groups_in(block) if group.names in names]  # with new classes
        block._gemmery_projections = ProjectionsRunner(router, renewed)


def _install_in(model: Any, router: Router, declined: dict[str, None]) -> Iterator[LayerUse]:
    fused: dict[Any, LayerUse] = {}  # by linear
    serves_attention = has_attention(router.library)
    like, tested = activation_like(model), _tested_by_type(model)
    for module in model.modules():  # A block's chain notes the classes of its linear layers.
        is_plain = is_linear(module) and not obstacle_in(module) and module not in tested
        if is_plain and router.could_run(product_of(module)):
            attach(module, LinearRunner(router, module))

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
        elif kind := kind_of_layer(module):
            if entry := kind.install(router, name, module, _TESTS_TYPES * (module in tested)):
                yield entry
        elif type(module) is PackedLinear:
            module.library, module.is_projection = router.library, module in joined
            is_fused = module in fused and fused[module].rows
            if is_fused:
                yield replace(fused[module], reason="")
            if not is_fused or module in joined:
                yield use(name, product_of(module), module)
        elif not is_linear(module):
            chain = None if module in tested else chain_of(module)
            steps = chain.fused if chain else []
            if any(router.could_run(step.described(module)) for step in steps):
                attach(module, None)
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
    share(model.modules())
    share((module for module in model.modules() if type(module) is PackedLinear), ("library",))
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
