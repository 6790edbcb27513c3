"""What a fusion assumes about a block, checked before each call. Dynamo traces this."""

from collections.abc import Hashable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.modules import module as all_modules

from .bytecode import Namespace, NotUnderstood
from .classes import original_class

_Module, _is_dynamo_compiling = torch.nn.Module, torch.compiler.is_dynamo_compiling


def has_global_hooks() -> Any:
    """Whether a hook is registered for every module, which would see the calls that are fused."""
    return (
        all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


class Child(str):
    """The name of one of the block's submodules."""


def _is_proxy(module: Any, cls: type) -> bool:
    """Whether the module is torch.export's stand-in for `cls`: a subclass of the same name."""
    is_alike = isinstance(module, cls) and type(module).__name__ == cls.__name__
    return is_alike and torch.compiler.is_exporting()


def _is_same_partial(found: Any, known: Any) -> bool:
    """Compares two partial functions by value, since Dynamo cannot compare them by identity."""
    if not (isinstance(found, partial) and isinstance(known, partial)):
        return False
    return found.func is known.func and not found.args and found.keywords == known.keywords


def identity_of(value: Any) -> Hashable:
    if type(value) is partial and not value.args:
        return id(value.func), *((name, id(each)) for name, each in value.keywords.items())
    return id(vars(value) if type(value) is Namespace else value)


class Assumptions:
    """A block's assumptions. Modules are held by name and type, so none is kept alive."""

    def __init__(self, block: Any) -> None:
        self.cls, self.original = type(block), original_class(block)
        self.children: list[tuple[str, type]] = []  # those that a fused call goes around
        self.shared: list[tuple[Any, str, Any]] = []  # attributes of classes, globals and the like
        self.entries: list[tuple[str, str, Any]] = []  # of a child, or under "" of the block
        self.called: list[str] = []  # the children's names, which an attribute would hide
        self.order: tuple[str, ...] = ()  # of a Sequential's children

    def identity(self) -> Hashable:
        shared = ((identity_of(owner), name, id(value)) for owner, name, value in self.shared)
        entries = ((path, name, identity_of(value)) for path, name, value in self.entries)
        children = ((name, id(cls)) for name, cls in self.children)
        return id(self.cls), *map(tuple, (children, shared, entries, self.called)), self.order

    def keep(self, owner: Any, name: str) -> Any:
        """Returns an attribute of a class, function or Python module, and assumes it stays."""
        value = getattr(owner, name)
        if not any(owner is other and name == known for other, known, _ in self.shared):
            self.shared.append((owner, name, value))
        return value

    def attribute(self, module: Any, path: str, owner: Any, name: str) -> Any:
        """Looks a name up for the forward of `module`, which is the block or its child `path`."""
        if issubclass(type(owner), (Namespace, ModuleType)) and name in vars(owner):
            return self.keep(owner, name)
        if owner is not module or any(name in vars(cls) for cls in type(module).__mro__):
            raise NotUnderstood
        own = vars(module)
        if name in own:
            self.entries.append((path, name, own[name]))
            return own[name]
        if path or name not in module._modules:
            raise NotUnderstood
        self.called.append(name)
        return Child(name)

    def hold(self, block: Any) -> bool:
        """Whether every assumption is still true of the block."""
        if type(block) is not self.cls and not _is_proxy(block, self.cls):
            return False
        own, modules = block.__dict__, block._modules
        members = self.original.__dict__
        for name in self.called:
            if name in own or name in members:
                return False
        if self.order and tuple(modules) != self.order:
            return False
        call, is_traced = _Module.__call__, _is_dynamo_compiling()
        for name, cls in self.children:
            child = modules.get(name)
            if type(child) is not cls and not _is_proxy(child, cls):
                return False
            state = child.__dict__  # This is quicker to search than the module.
            if is_traced:  # Dynamo puts no guard on these attributes, as for any module's call.
                hooks = child._forward_hooks or child._forward_pre_hooks
                hooks = hooks or child._backward_hooks or child._backward_pre_hooks
            else:
                hooks = state["_forward_hooks"] or state["_forward_pre_hooks"]
                hooks = hooks or state["_backward_hooks"] or state["_backward_pre_hooks"]
            if hooks or "forward" in state or cls.__call__ is not call:
                return False
        for path, name, value in self.entries:
            found = (modules[path].__dict__ if path else own).get(name)
            if found is not value and not _is_same_partial(found, value):
                return False
        for owner, name, value in self.shared:  # noqa: SIM110 (A generator costs more.)
            if getattr(owner, name, None) is not value:
                return False
        return True
