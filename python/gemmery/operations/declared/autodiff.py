"""Lets PyTorch differentiate a reference that is written with NumPy."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import _numpy as torch_numpy

_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}


def _in_pytorch(value: Any) -> Any:
    if isinstance(value, Tracked):
        return value.array
    if isinstance(value, np.ndarray):
        return torch_numpy.ndarray(torch.from_numpy(value.copy()))
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return np.dtype(value).name
    return type(value)(map(_in_pytorch, value)) if type(value) in (list, tuple) else value


def _tracked(value: Any) -> Any:
    if isinstance(value, torch_numpy.ndarray):
        return Tracked(value.tensor)
    return type(value)(map(_tracked, value)) if type(value) in (list, tuple) else value


def _apply(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    return _tracked(
        function(*_in_pytorch(arguments), **{key: _in_pytorch(x) for key, x in named.items()})
    )


def _log_sum_exp(array: Any, axis: int = 0, keepdims: bool = False) -> Any:
    return torch_numpy.ndarray(torch.logsumexp(array.tensor, axis, keepdims))


class Tracked(np.lib.mixins.NDArrayOperatorsMixin):
    """A PyTorch tensor that NumPy's functions accept, and pass to their twins in PyTorch."""

    def __init__(self, tensor: Any) -> None:
        self.array = torch_numpy.ndarray(tensor)

    @property
    def dtype(self) -> Any:
        return np.dtype(self.array.dtype.name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(found := getattr(self.array, name)):
            return lambda *arguments, **named: _apply(found, *arguments, **named)
        return _tracked(found)

    def __len__(self) -> int:
        return len(self.array)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.array)

    def __index__(self) -> int:
        return operator.index(self.array)

    def __getitem__(self, index: Any) -> Any:
        return _apply(operator.getitem, self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        changed = Tracked(self.array.tensor.clone())  # Autograd may have saved the old values.
        _apply(operator.setitem, changed, index, value)
        self.array = changed.array

    def __array__(self, *_: object, **__: object) -> Any:
        if self.array.tensor.requires_grad:
            raise TypeError("it copies a result into a plain array")
        return self.array.tensor.numpy()

    def __array_function__(self, function: Any, _: object, arguments: Any, named: Any) -> Any:
        module = torch_numpy.linalg if "linalg" in function.__module__ else torch_numpy
        return _apply(getattr(module, function.__name__), *arguments, **named)

    def __array_ufunc__(self, ufunc: Any, method: str, *arguments: Any, **named: Any) -> Any:
        name, outputs = ufunc.__name__, named.pop("out", ())
        if method == "reduce":
            twin = _log_sum_exp if name == "logaddexp" else getattr(torch_numpy, _REDUCTIONS[name])
            result = _apply(twin, *arguments, **{"axis": 0} | named)
        elif method != "__call__":
            raise TypeError(f"PyTorch has no {name}.{method}")
        elif hasattr(torch_numpy, name):
            result = _apply(getattr(torch_numpy, name), *arguments, **named)
        else:  # such as SciPy's erf
            tensors = (torch_numpy.asarray(_in_pytorch(each)).tensor for each in arguments)
            result = Tracked(getattr(torch.special, name)(*tensors))
        for output in (each for each in outputs if isinstance(each, Tracked)):
            output.array = result.array
        return result


def as_tensor(result: Any) -> Any:
    """The PyTorch tensor behind one of a reference's results."""
    return result.array.tensor if isinstance(result, Tracked) else torch.as_tensor(result)
