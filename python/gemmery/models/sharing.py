"""Lets compiled code check the runners of alike modules once. Dynamo traces this.

Before each call of compiled code, Dynamo checks every object that it read, by the path that led
there. Paths through each module's own runner would cost a model's step about half a millisecond.
So alike modules hold a key, and traced code reads one set of runners from a table. The key is only
a short cut: a module without a known one, as after unpickling, is read in the usual way.
"""

import uuid
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import torch

RUNNERS = ("_gemmery", "_gemmery_projections")  # the attributes that hold a module's runners
KEY = "_gemmery_key"
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
_keys: dict[Hashable, str] = {}  # by identity
# An entry keeps alive the objects whose ids are in its identity. It holds no module and no tensor.
_entries: dict[str, dict[str, Any]] = {}


def attribute(module: Any, name: str) -> Any:
    """One of the module's RUNNERS, or a packed layer's library, or None."""
    if _is_dynamo_compiling() and (key := getattr(module, KEY, "")) in _entries:
        return _entries[key].get(name)
    return getattr(module, name, None)


def _identity(held: Any) -> Hashable:
    """Equal for objects that compiled code may take for one another."""
    if hasattr(held, "identity"):
        return id(type(held)), held.identity()
    return getattr(held, "_origin", id(held))


def share(modules: Iterable[Any], names: tuple[str, ...] = RUNNERS) -> None:
    """Gives the modules their keys. One that is like no other gets none, which saves an entry."""
    found = []
    for module in modules:
        if held := {name: x for name in names if (x := vars(module).get(name)) is not None}:
            found.append((module, held, tuple((name, _identity(x)) for name, x in held.items())))
    counts = Counter(identity for _, _, identity in found)
    for module, held, identity in found:
        if identity not in _keys and counts[identity] > 1:
            _entries[_keys.setdefault(identity, uuid.uuid4().hex)] = held
        vars(module)[KEY] = _keys.get(identity, "")
