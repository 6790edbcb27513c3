"""The subclass that a module takes on when it is accelerated.

Swapping a module's class leaves its parameters, its hooks and its name alone.
"""

import functools
import threading
from abc import ABCMeta
from typing import Any, NoReturn

import torch

from .. import pickles
from ..runtime.errors import UnsupportedError
from .sharing import RUNNERS, attribute, share

# A class that has its own version of one of these could notice a subclass, or be broken by it.
_SPECIAL = (
    *("__getattr__", "__getattribute__", "__setattr__"),
    *("__init_subclass__", "__reduce__", "__reduce_ex__"),
)


class _Running(threading.local):
    """The innermost forward in this thread whose layers share an input; see `projections`."""

    def __init__(self) -> None:
        self.forward: Any = None


running = _Running()


def _original_of(cls: Any) -> Any:
    return vars(cls).get("_gemmery_original", cls)


def original_class(module: Any) -> Any:
    return _original_of(type(module))


class _EqualToOriginal(ABCMeta):
    """Makes a subclass equal its original, for tools that look a module's type up in a table."""

    def __eq__(cls, other: object) -> bool:
        return cls is other or _original_of(cls) is other

    def __hash__(cls) -> int:
        return type.__hash__(_original_of(cls))


def is_ordinary(module: Any) -> bool:
    """Whether the module is made, copied and searched for attributes as any other is."""
    cls = original_class(module)
    own = (base for base in cls.__mro__ if base not in torch.nn.Module.__mro__)
    is_plain = type(cls) in (type, ABCMeta)
    return is_plain and all(vars(base).keys().isdisjoint(_SPECIAL) for base in own)


def attach(module: Any, runner: Any, name: str = RUNNERS[0]) -> None:
    """Gives the module its accelerated class and a runner.

    The module itself holds every runner's name, since compiled code would otherwise copy the
    class's dict on each call to check the default.
    """
    module.__class__ = accelerated_class(original_class(module))
    vars(module).update(dict.fromkeys(set(RUNNERS) - set(vars(module))), **{name: runner})


def _refuse_script(module: Any) -> NoReturn:
    raise UnsupportedError(
        "mode: torch.jit.script cannot compile an accelerated model; "
        "use torch.compile or torch.export, or call the summary's undo() first"
    )


@functools.cache
def accelerated_class(original: Any) -> Any:
    @functools.wraps(original.forward)  # Export reads its signature.
    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        # A hook of Hugging Face's `accelerate` keeps this function, and calls it after an undo.
        runner = attribute(self, "_gemmery_projections")
        if runner is not None:
            return runner.run(self, original.forward, arguments, named)
        runner = attribute(self, "_gemmery")
        if runner is None or named:
            return original.forward(self, *arguments, **named)
        return runner.run(self, original.forward, arguments)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return pickles.blank_module, (original_class(self),), self.__getstate__()

    def restore(self: Any, state: Any) -> None:
        original.__setstate__(self, state)
        if self._gemmery_projections is not None:
            self._gemmery_projections = self._gemmery_projections.renewed(self)
        elif self._gemmery is not None:
            self._gemmery = self._gemmery.renewed(self)
        share([self])

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "__setstate__": restore,
        "__prepare_scriptable__": _refuse_script,
        "__module__": original.__module__,
        **dict.fromkeys(RUNNERS),
        "_gemmery_original": original,
    }
    meta = type(original)
    if meta in (type, ABCMeta):
        meta = _EqualToOriginal
    return meta(original.__name__, (original,), members)
