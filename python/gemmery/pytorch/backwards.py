"""Autograd for a declared operation whose release has its backward."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from ..calls.declarations import Declaration
from ..calls.declared import unpacked
from ..calls.expressions import evaluate, solve_sizes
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
        if backward.sizes or backward.passed_outputs:
            sizes = _sizes(declared, context.shapes, numbers)
            named |= {name: int(sizes[name]) for name in backward.sizes}
            _add_outputs(backward, named, sizes, any_gradient)
        results = library.run(backward.name, **named)
        results = results if isinstance(results, tuple) else (results,)
        written = (link.of_inputs[backward.names[at]] for at in backward.written)
        of_inputs = dict(zip(written, results, strict=True))
        needed = zip(declared.names, context.needs_input_grad[2:], strict=False)
        return None, None, *[of_inputs[name] if is_needed else None for name, is_needed in needed]


def _sizes(
    forward: Declaration, shapes: Mapping[str, Any], numbers: Mapping[str, Any]
) -> dict[str, int]:
    tensors = (each for each in forward.kernels[0].tensors if each["name"] in shapes)
    extents = [x for t in tensors for x in zip(t["shape"], shapes[t["name"]], strict=True)]
    passed = {name: numbers[name] for name in forward.sizes if numbers.get(name) is not None}
    defaults = {x["name"]: x["default"] for x in forward.kernels[0].scalars if x.get("is_size")}
    return defaults | solve_sizes(extents, passed)


def _add_outputs(
    backward: Declaration, named: dict[str, Any], sizes: Mapping[str, int], like: Any
) -> None:
    """Adds the gradients that the backward cannot allocate, and copies what it overwrites."""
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
    for tensor in (each for each in tensors if each["name"] in backward.passed_outputs):
        if (name := tensor["name"]) in named:
            named[name] = named[name].clone()
        else:
            make = like.new_zeros if tensor["role"] == "inout" else like.new_empty
            shape = [evaluate(extent, sizes) for extent in tensor["shape"]]
            named[name] = make(shape, dtype=framework_type(tensor["dtype"]))
