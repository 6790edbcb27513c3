"""Calls a user's NumPy or PyTorch functions, with the arguments that they name."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PyTorch:
    """Marks a reference or a baseline as taking and returning PyTorch tensors."""

    function: Callable[..., Any]


def unknown_arguments(function: Callable[..., Any], available: Collection[str]) -> list[str]:
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind is not parameter.VAR_KEYWORD
        and parameter.default is parameter.empty
        and parameter.name not in available
    ]


_signature_of = functools.lru_cache(maxsize=64)(inspect.signature)  # Each trial asks several times.


def bound(function: Callable[..., Any], available: Mapping[str, object]) -> functools.partial[Any]:
    is_plain = inspect.isfunction(function)  # Another callable may not be hashable.
    parameters = (_signature_of if is_plain else inspect.signature)(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return functools.partial(
        function, **{name: x for name, x in available.items() if takes_all or name in parameters}
    )
