"""The one custom operator that stands for every call, and the choice of when to use it.

A call on plain tensors, with no mode active, is launched directly. Any other goes through the
operator, so tracers, modes and tensor subclasses see it. The operator takes the tensors and a
*recipe*: JSON text that names the library, the call and its settings, for any process.

A trip through the dispatcher and back into Python costs twice as much as a launch. So plain tensors
also skip the dispatcher when they need gradients, and when compiled code calls the operator.
"""

import functools
import json
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils.flop_counter import register_flop_formula

from ..pickles import OPERATOR_NAMESPACE, library_from
from ..runtime.errors import OperandError
from ..runtime.plans import Arrays, describe
from .backwards import RUNS, with_backward
from .gradients import GRADIENTS, kept_for_backward
from .repeats import has_active_mode, repeat
from .rules import autocast, count_flops
from .tensors import (
    PLAIN_TYPES,
    check_device,
    framework_type,
    launch_if_plain,
    view_without_address,
)
from .tracing import constant_when_compiling

_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled
_is_function_mode_enabled = torch._C._is_torch_function_mode_enabled
_is_jit_tracing = torch._C._is_tracing
_is_functorch_active = torch._C._are_functorch_transforms_active
_PLAIN_OR_NONE = PLAIN_TYPES | {type(None)}
_BACKENDS = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
# A release holds only some layouts, so a compiler must leave the operands' strides alone.
_EXACT_STRIDES = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
TAGS = _EXACT_STRIDES, torch.Tag.pt2_compliant_tag


def is_transformed() -> bool:
    """Whether torch.func, forward-mode differentiation or the TorchScript tracer is at work."""
    return bool(_is_functorch_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing())


def _only_sets_default_device() -> bool:
    """Whether the only function mode is torch.set_default_device's, which no call depends on."""
    return bool(
        _is_function_mode_enabled()
        and torch._C._len_torch_function_stack() == 1
        and type(torch._C._get_function_stack_at(0)) is DeviceContext
    )


def call(
    library: Any,
    name: str,
    tensors: Sequence[Any],
    written: Sequence[int],
    settings: tuple[Any, ...],
) -> list[Any]:
    """Makes a call, and returns the tensors that it wrote. Dynamo traces this."""
    compiling = _is_dynamo_compiling()
    if compiling or _is_any_autocast_enabled():
        tensors, addend = autocast(name, tensors, written)
        if addend is not None:
            return [call(library, name, tensors, written, settings)[0] + addend]
    if compiling:
        return _through_operator(library, name, tensors, *_specialised((tuple(written), settings)))
    in_mode = has_active_mode()
    if not in_mode and (outputs := launch_if_plain(library, name, tensors, written, settings)):
        return outputs
    if _PLAIN_OR_NONE.issuperset(map(type, tensors)):
        if in_mode and _only_sets_default_device():
            with torch._C.DisableTorchFunction():
                return call(library, name, tensors, written, settings)
        if not in_mode and name in GRADIENTS and _wants_gradient(tensors, written):
            compute = functools.partial(call, library, name, tensors, written, settings)
            return [_Differentiable.apply(compute, (library, name, settings), *tensors)]
        if not in_mode and name in RUNS and _wants_gradient(tensors, written):
            compute = functools.partial(call, library, name, tensors, written, settings)
            return with_backward(compute, library, name, tensors, settings)
    _check_for_dispatcher(library, name, tensors, written, settings)
    return _through_operator(library, name, tensors, written, settings)


def _wants_gradient(tensors: Sequence[Any], written: Sequence[int]) -> bool:
    return bool(
        torch.is_grad_enabled()
        and all(tensors[position] is None for position in written)
        and torch._C._any_requires_grad(*tensors)
    )


def _specialised(settings: Any) -> Any:
    """The settings with each of Dynamo's symbolic numbers fixed, since a recipe needs values."""
    if isinstance(settings, tuple):
        return tuple([_specialised(setting) for setting in settings])
    if isinstance(settings, (int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(settings)
    return settings


def _is_constant(setting: object) -> bool:
    if isinstance(setting, tuple):
        return all(map(_is_constant, setting))
    return setting is None or isinstance(setting, str | int | float | Real)


def _check_for_dispatcher(
    library: Any, name: str, tensors: Sequence[Any], written: Sequence[int], settings: Any
) -> None:
    """Raises a clear error for any argument that the dispatcher would refuse obscurely."""
    valid = _is_constant(settings)
    for position, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            valid = False
        elif tensor.is_nested:
            raise OperandError(f"strides: an operand of {name} is nested, and not a dense tensor")
        elif type(tensor).__name__ == "DTensor":
            raise OperandError(f"type: an operand of {name} is a DTensor; pass its to_local()")
        elif position in written and tensor.is_neg():
            raise OperandError(f"type: an output of {name} has the negative bit set")
    if not valid:
        arrays = Arrays(view_without_address, tensors)
        describe(library._release.binary_for(tensors[0]), name, arrays, settings)
        raise OperandError(f"type: {name} takes dense tensors, and numbers and text as settings")


class Recipe(NamedTuple):
    """The operator's text argument, parsed."""

    library: Any
    name: str
    given: tuple[bool, ...]  # for each of the call's positions, whether it has a tensor
    written: tuple[int, ...]
    settings: tuple[Any, ...]

    def placed(self, tensors: Sequence[Any]) -> list[Any]:
        """The call's arrays: the operator's tensors, with None wherever the call had none."""
        remaining = iter(tensors)
        return [next(remaining) if given else None for given in self.given]


@functools.lru_cache(maxsize=4096, typed=True)
def _text_of(*parts: Any) -> str:
    def plain(number: Any) -> float:
        return int(number) if isinstance(number, Integral) else float(number)

    return json.dumps(parts, default=plain, separators=(",", ":"))


@constant_when_compiling
def recipe_text(
    path: str, checksum: str, name: str, given: Any, written: Any, settings: Any
) -> str:
    return _text_of(path, checksum, name, given, written, *settings)


@functools.lru_cache(maxsize=4096)
def read_recipe(text: str) -> Recipe:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    path, checksum, name, given, written, *settings = frozen(json.loads(text))
    return Recipe(library_from(path, checksum), name, given, written, tuple(settings))


def _through_operator(
    library: Any, name: str, tensors: Sequence[Any], written: Sequence[int], settings: Any
) -> list[Any]:
    path, checksum = library._origin
    given = tuple([tensor is not None for tensor in tensors])
    recipe = recipe_text(path, checksum, name, given, tuple(written), settings)
    present = [tensor for tensor in tensors if tensor is not None]
    outputs = [tensors[position] for position in written if given[position]]
    if not outputs:
        return list(operator(present, recipe))
    if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in present]):  # noqa: C419
        _refuse_gradient_into_output()
    # No tracer can follow an operator that both writes and returns tensors. The TorchScript
    # tracer and torch.func cannot follow one that writes at all.
    can_write = _is_dynamo_compiling() or not (_is_jit_tracing() or _is_functorch_active())
    if can_write and len(outputs) == len(written):
        read = [t for at, t in enumerate(tensors) if t is not None and at not in written]
        writing_operator(read, outputs, recipe)
        return outputs
    results = zip(written, operator(present, recipe), strict=True)
    return [tensors[at].copy_(result) if given[at] else result for at, result in results]


def _refuse_gradient_into_output() -> NoReturn:
    raise OperandError(
        "grad: an operand requires grad, and a call that is given its output records none; "
        "leave out= away, or call under torch.no_grad()"
    )


def _launch(tensors: Sequence[Any], text: str) -> Any:
    """The functional operator's kernel, which writes to a copy of each output that was given."""
    recipe = read_recipe(text)
    placed = recipe.placed(tensors)
    for position in recipe.written:
        if placed[position] is not None:
            placed[position] = placed[position].clone()
    library, name, _, written, settings = recipe
    return launch_if_plain(library, name, placed, written, settings, True)


def _placed_with_outputs(recipe: Recipe, read: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    inputs, remaining = iter(read), iter(outputs)
    return [
        next(remaining) if position in recipe.written else next(inputs) if given else None
        for position, given in enumerate(recipe.given)
    ]


def _launch_into(read: Sequence[Any], outputs: Sequence[Any], text: str) -> None:
    library, name, _, written, settings = recipe = read_recipe(text)
    placed = _placed_with_outputs(recipe, read, outputs)
    launch_if_plain(library, name, placed, written, settings, True)


def _checked_arrays(recipe: Recipe, placed: Sequence[Any]) -> Arrays:
    binary, arrays = (
        recipe.library._release.binary_for(placed[0]),
        Arrays(view_without_address, placed),
    )
    describe(binary, recipe.name, arrays, recipe.settings)
    check_device(binary, placed[0].device)
    return arrays


def _fake(tensors: Sequence[Any], text: str) -> list[Any]:
    recipe = read_recipe(text)
    placed = recipe.placed(tensors)
    new = {
        position: placed[0].new_empty(view.shape, dtype=framework_type(view.dtype))
        for position, (view, _) in _checked_arrays(recipe, placed).new.items()
    }
    return [new[at] if at in new else torch.empty_like(placed[at]) for at in recipe.written]


def _fake_into(read: Sequence[Any], outputs: Sequence[Any], text: str) -> None:
    recipe = read_recipe(text)
    _checked_arrays(recipe, _placed_with_outputs(recipe, read, outputs))


def _needs_gradient(tensors: Sequence[Any], text: str) -> bool:
    """Whether autograd must record the call. Forward mode is refused, since it has no rule."""
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise OperandError(f"grad: {read_recipe(text).name} has no forward-mode derivative")
    return bool(torch.is_grad_enabled() and torch._C._any_requires_grad(tensors))


def _below_autograd(keys: Any, tensors: Sequence[Any], text: str) -> Any:
    below = keys & torch._C._after_autograd_keyset
    if below.highestPriorityTypeId() in _BACKENDS:  # This saves compiled code a second dispatch.
        return _launch(tensors, text)
    with torch._C._AutoDispatchBelowAutograd():
        return operator.redispatch(below, tensors, text)


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, compute: Callable[[], Any], what: Any, *tensors: Any) -> Any:
        """Runs `compute`. `what` holds the library, the call's name and its settings."""
        _, name, settings = context.what = what
        needed = context.needs_input_grad[2:]
        context.save_for_backward(*kept_for_backward(name, settings, tensors, needed))
        return compute()[0]

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        library, name, settings = context.what
        tensors, needed = context.saved_tensors, context.needs_input_grad[2:]
        return None, None, *GRADIENTS[name](library, gradient, tensors, needed, settings), None


def _with_autograd(keys: Any, tensors: Sequence[Any], text: str) -> Any:
    if not _needs_gradient(tensors, text):
        return _below_autograd(keys, tensors, text)
    library, name, _, _, settings = recipe = read_recipe(text)
    if name not in GRADIENTS and name not in RUNS:
        raise OperandError(
            f"grad: an operand requires grad, and only {', '.join(GRADIENTS)} record any; "
            f"call {name} under torch.no_grad()"
        )
    if _is_functorch_active():
        raise OperandError(f"grad: torch.func cannot differentiate {name}; use torch.autograd")
    compute = functools.partial(_below_autograd, keys, tensors, text)
    if name in RUNS:
        return with_backward(compute, library, name, recipe.placed(tensors), settings)
    return [_Differentiable.apply(compute, (library, name, settings), *recipe.placed(tensors))]


def _into_with_autograd(keys: Any, read: list[Any], outputs: list[Any], text: str) -> None:
    if _needs_gradient([*read, *outputs], text):
        _refuse_gradient_into_output()
    with torch._C._AutoDispatchBelowAutograd():
        writing_operator.redispatch(keys & torch._C._after_autograd_keyset, read, outputs, text)


def _vmap_rule(info: Any, axes: Any, tensors: Sequence[Any], text: str) -> tuple[Any, Any]:
    """Runs each member of vmap's batch as a call of its own."""
    members = [
        [t] * info.batch_size if axis is None else t.movedim(axis, 0).contiguous() if axis else t
        for t, axis in zip(tensors, axes[0], strict=True)
    ]
    results = [operator(list(member), text) for member in zip(*members, strict=True)]
    outputs = [torch.stack(each) for each in zip(*results, strict=True)]
    return outputs, [0] * len(outputs)


def _flops(tensors: Sequence[Any], text: str, out_val: Sequence[Any]) -> Any:
    recipe = read_recipe(text)
    return count_flops(recipe.name, recipe.placed(tensors), recipe.written, out_val)


def _flops_into(read: Sequence[Any], outputs: Sequence[Any], text: str, out_val: None) -> Any:
    recipe = read_recipe(text)
    placed = _placed_with_outputs(recipe, read, outputs)
    return count_flops(recipe.name, placed, recipe.written, outputs)


def _launch_if_plain(tensors: Sequence[Any], text: str) -> Any:
    """Launches the call and returns its new outputs, or None if it needs the dispatcher."""
    library, name, given, written, settings = recipe = read_recipe(text)
    if any(given[position] for position in written) or has_active_mode():
        return None
    return launch_if_plain(library, name, recipe.placed(tensors), written, settings)


def _launch_or_dispatch(tensors: Sequence[Any], recipe: str) -> Any:
    """The operator as Python calls it, such as from compiled code. Plain tensors skip dispatch."""
    outputs = repeat(recipe, tensors, _launch_if_plain, tensors, recipe) if tensors else None
    return _dispatch(tensors, recipe) if outputs is None else outputs


_operators = torch.library.Library(OPERATOR_NAMESPACE, "FRAGMENT")


def _define(name: str, schema: str, launch: Any, fake: Any, autograd: Any) -> Any:
    _operators.define(name + schema, tags=TAGS)
    _operators.impl(name, launch, "CompositeExplicitAutograd")
    _operators.impl(name, autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(f"{OPERATOR_NAMESPACE}::{name}", fake, lib=_operators)
    return getattr(getattr(torch.ops, OPERATOR_NAMESPACE), name).default


_RETURNING = "(Tensor[] tensors, str recipe) -> Tensor[]"
_WRITING = "(Tensor[] read, Tensor(a!)[] written, str recipe) -> ()"
operator = _define("call", _RETURNING, _launch, _fake, _with_autograd)
writing_operator = _define("call_into", _WRITING, _launch_into, _fake_into, _into_with_autograd)
torch.library.register_vmap(operator, _vmap_rule, lib=_operators)
register_flop_formula(operator.overloadpacket, get_raw=True)(_flops)
register_flop_formula(writing_operator.overloadpacket, get_raw=True)(_flops_into)
_dispatch, operator._op = operator._op, _launch_or_dispatch
