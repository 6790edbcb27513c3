"""Swaps modules' classes, which leaves their parameters, their hooks and their names alone."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..coverage import REACH
from ..errors import DeviceError
from ..torch_gradients import DTYPE_NAMES
from .attending import AttentionRunner, has_attention, head_dim_of, is_attention
from .chains import chain_of
from .linears import (
    LEAST_TRAINED_FLOPS,
    LinearRunner,
    PackedLinear,
    is_linear,
    obstacle_in,
    original_class,
    product_of,
)
from .packing import activation_like, pack_layers
from .products import Product, Route, Router, part_on, route_in
from .steps import BlockRunner
from .summary import EVERY_COUNT, LayerUse, Summary


def _blank(original: type) -> Any:
    """An instance for pickle or deepcopy to fill."""
    return object.__new__(_accelerated_class(original))


@functools.cache
def _accelerated_class(original: Any) -> Any:
    is_one_product = is_linear(object.__new__(original))

    @functools.wraps(original.forward)  # Export reads its signature.
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        runner = self._gemmery
        if runner is not None and not named and (len(arguments) == 1 or not is_one_product):
            y = runner.run(self, *arguments)
            if y is not None:
                return y
        return original.forward(self, *arguments, **named)

    def reduced(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    members = {
        "forward": forward,
        "__reduce_ex__": reduced,
        "__module__": original.__module__,
        "_gemmery": None,
        "_gemmery_original": original,
    }
    return type(original)(original.__name__, (original,), members)


def _attach(module: Any, runner: Any) -> None:
    module.__class__ = _accelerated_class(original_class(module))
    module._gemmery = runner


def _detach(module: Any) -> None:
    if vars(module).pop("_gemmery", None) is not None:
        module.__class__ = original_class(module)


def _reason_for(route: Route) -> str:
    if not route.operation:
        return "the release has no such kernel"
    if route.rows == EVERY_COUNT:
        return ""
    if not route.spans:
        return "the release was not tuned on it"
    lost = [f"M = {each.tuned} ({each.speedup:.2f}x)" for each in route.spans if not each.is_won]
    untuned = f"no M within a factor of {REACH} was tuned"
    return f"the release was slower at {', '.join(lost)}; or {untuned}" if lost else untuned


def _use(router: Router, name: str, product: Product, weight: Any) -> LayerUse:
    """With the weight's present device and dtype, or for fp32 with the best that autocast has."""
    sizes = ":".join((f"Mx{product.n}x{product.k}", *product.fusion))
    text = f"{product.layer} {product.layout} {sizes}"
    own = DTYPE_NAMES.get(weight.dtype, str(weight.dtype).removeprefix("torch."))
    try:
        part = part_on(router.library, weight.device)
    except DeviceError:
        reason = f"it is on {weight.device}, and the release is for {router.library.arch}"
        return LayerUse(name, f"{own} {text}", (), reason)
    dtypes = [own, *DTYPE_NAMES.values()] if own == "float32" else [own]
    routes = {dtype: route_in(part, product, dtype, router.everywhere) for dtype in dtypes}
    dtype = max(routes, key=lambda each: (bool(routes[each].rows), bool(routes[each].operation)))
    described = f"{dtype} {text}{'' if dtype == own else ', under autocast alone'}"
    return LayerUse(name, described, routes[dtype].rows, _reason_for(routes[dtype]))


def _install_in(model: Any, router: Router) -> Iterator[LayerUse]:
    fused: dict[Any, LayerUse] = {}  # by linear
    attends = has_attention(router.library)
    like = activation_like(model)

    def use(name: str, product: Product, linear: Any) -> LayerUse:
        return _use(router, name, product, like if type(linear) is PackedLinear else linear.weight)

    for name, module in model.named_modules():
        if attends and is_attention(module):
            runner = AttentionRunner(router)
            if head_dim_of(module):  # Otherwise the summary could not say who runs it.
                module._gemmery = runner
            yield runner.use(name, module, like)
        elif type(module) is PackedLinear:
            module.library = router.library
            is_fused = module in fused and fused[module].rows
            yield fused[module] if is_fused else use(name, product_of(module), module)
        elif not is_linear(module):
            chain = chain_of(module)
            for step in chain.fused if chain else ():
                product = step.described(module)
                if chain and router.could_run(product):
                    _attach(module, BlockRunner(router, chain))
                for child in step.linears:
                    linear = module._modules[child]
                    fused[linear] = use(f"{name}.{child}".lstrip("."), product, linear)
        elif obstacle := obstacle_in(module):
            yield LayerUse(name, type(module).__name__, (), obstacle)
        else:
            if router.could_run(product_of(module)):
                _attach(module, LinearRunner(router))
            # Where a fused layer is not run as one, its linears still may be.
            alone = use(name, product_of(module), module)
            if module in fused:
                yield fused[module]
            if module not in fused or alone.rows:
                yield alone


def install(
    model: Any, library: Any, everywhere: bool, quantize: str | None, config: Any
) -> Summary:
    """It replaces any earlier release in the model."""
    packing = pack_layers(model, library, quantize, config)
    for module in model.modules():
        _detach(module)
    packing.apply()
    layers = tuple(
        replace(use, product=f"{use.product}, not rounded since {packing.not_rounded[use.name]}")
        if use.name in packing.not_rounded
        else use
        for use in _install_in(model, Router(library, everywhere))
    )
    # A summary that is kept must not keep the model's memory.
    changed = weakref.WeakSet(module for module in model.modules() if "_gemmery" in vars(module))

    def undo() -> None:
        for module in changed:
            _detach(module)
        packing.undo()

    least, note = LEAST_TRAINED_FLOPS.get(activation_like(model).device.type), ""
    if least and model.training and not everywhere:
        note = f"PyTorch also runs eager calls below {least / 1e9:g} GFLOP that need a gradient."
    return Summary(layers, undo, note)
