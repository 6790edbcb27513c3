"""Autograd for a declared operation whose release has its backward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ..calls.declarations import Declaration
from ..calls.declared import unpacked
from ..runtime.errors import OperandError
from .tensors import framework_type

RUNS = ("run", "run_rotated")  # the calls that `Library.run` makes


def with_backward(
    compute: Callable[[], list[Any]], library: Any, call: str, tensors: Sequence[Any], settings: Any
) -> list[Any]:
    """Returns the outputs of `compute`, which makes that call, and records their gradient."""
    operation, tensors, numbers = unpacked(call, tensors, settings)
    declared = library._declarations.get(operation)
    if not declared or not declared.backward:
        raise OperandError(
            f"grad: an operand requires grad, and this library has no backward for {operation}; "
            "name one under `backward` in its sweep, or call it under torch.no_grad()"
        )
    for name, tensor in zip(declared.names, tensors, strict=False):
        is_served = name in declared.backward.of_inputs.values()
        if tensor is not None and tensor.requires_grad and not is_served:
            raise OperandError(
                f"grad: {name} requires grad, and {declared.backward.operation} computes none for "
                f"it; pass {name}.detach()"
            )
    return list(_WithBackward.apply(compute, (library, declared, numbers), *tensors))


class _WithBackward(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, compute: Callable[[], list[Any]], what: Any, *tensors: Any) -> Any:
        """Runs `compute`. `what` holds the library, the declaration and the call's numbers."""
        _, declared, _ = context.what = what
        link, outputs = declared.backward, compute()
        results = {declared.names[at]: y for at, y in zip(declared.written, outputs, strict=True)}
        values = dict(zip(declared.names, tensors, strict=False)) | results
        context.save_for_backward(*[values[x] for x in link.saved.values() if x in values])
        context.shapes = {name: x.shape for name, x in values.items() if x is not None}
        context.results = {name: y.dtype for name, y in results.items()}
        flowing = link.of_outputs.values()
        context.mark_non_differentiable(*[y for name, y in results.items() if name not in flowing])
        context.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        library, declared, numbers = context.what
        if (any_gradient := next((x for x in gradients if x is not None), None)) is None:
            return (None,) * len(context.needs_input_grad)
        link, backward = declared.backward, library._declarations[declared.backward.operation]
        defaults = declared.kernels[0].scalars
        values = {each["name"]: each["default"] for each in defaults if not each.get("is_size")}
        values |= {name: number for name, number in numbers.items() if number is not None}
        kept = [name for name in link.saved.values() if name in declared.names]
        values |= zip(kept, context.saved_tensors, strict=True)
        named: dict[str, Any] = {own: values.get(name) for own, name in link.saved.items()}
        of_outputs = dict(zip(context.results, gradients, strict=True))
        for own, name in link.of_outputs.items():
            if (gradient := of_outputs[name]) is None:
                gradient = any_gradient.new_zeros(context.shapes[name], dtype=context.results[name])
            named[own] = gradient
        named = {own: x.contiguous() if torch.is_tensor(x) else x for own, x in named.items()}
        _prepare_updates(backward, named, context.shapes, link.of_inputs, any_gradient)
        results = library.run(backward.name, **named)
        results = results if isinstance(results, tuple) else (results,)
        written = (link.of_inputs[backward.names[at]] for at in backward.written)
        of_inputs = dict(zip(written, results, strict=True))
        needed = zip(declared.names, context.needs_input_grad[2:], strict=False)
        return None, None, *[of_inputs[name] if is_needed else None for name, is_needed in needed]


def _prepare_updates(
    backward: Declaration,
    named: dict[str, Any],
    shapes: Mapping[str, Any],
    of_inputs: Mapping[str, str],
    like: Any,
) -> None:
    """Copies each tensor that the backward overwrites, and zeroes each that it accumulates in."""
    dtypes = {name: x.dtype for name, x in named.items() if torch.is_tensor(x)}
    tensors = next(
        (
            kernel.tensors
            for kernel in backward.kernels
            if all(
                dtypes.get(t["name"]) in (None, framework_type(t["dtype"])) for t in kernel.tensors
            )
        ),
        backward.kernels[0].tensors,
    )
    for tensor in (each for each in tensors if each["role"] == "inout"):
        if (name := tensor["name"]) in named:
            named[name] = named[name].clone()
        else:
            shape, dtype = shapes[of_inputs[name]], framework_type(tensor["dtype"])
            named[name] = like.new_zeros(shape, dtype=dtype)
