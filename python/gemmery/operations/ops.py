"""Loads elementwise ops: a NumPy reference in `ops/NAME.py`, and a functor in `ops/NAME.hpp`."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gemmery.contracts.ops import Op
from gemmery.errors import InputError
from gemmery.plugins import load_module


@functools.cache
def ops_in(roots: Sequence[Path]) -> dict[str, Op]:
    """The ops under these folders, by lower-case name. An earlier folder's op wins."""
    found = {}
    for file in (file for root in reversed(roots) for file in sorted(root.glob("ops/*.py"))):
        module, source_digest = load_module(file)
        ops = getattr(module, "OPS", None)
        if not isinstance(ops, tuple | list) or not all(isinstance(op, Op) for op in ops):
            raise InputError(f"{file} must define OPS = [Op(...), ...]")
        if not file.with_suffix(".hpp").is_file():
            raise InputError(f"{file} needs its functors beside it, in {file.stem}.hpp")
        for op in ops:
            if not (op.name.isascii() and op.name.isalnum() and op.name.isidentifier()):
                raise InputError(f"{file}: the op name {op.name!r} is not letters and digits")
            header = f"ops/{file.stem}.hpp"
            found[op.name.lower()] = replace(op, header=header, source_digest=source_digest)
    return found
