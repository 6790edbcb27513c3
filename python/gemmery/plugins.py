"""Runs the Python files in a `kernels` folder: families, and elementwise ops."""

import hashlib
import sys
import traceback
import types
from pathlib import Path

import cloudpickle

from gemmery.errors import InputError


def load_module(file: Path) -> tuple[types.ModuleType, str]:
    """The module, and a hash of its source."""
    # Executed from source: cached bytecode would miss an edit that keeps the size and the time.
    source = file.read_bytes()
    module = types.ModuleType(f"gemmery_plugin_{file.parent.name}_{file.stem}")
    sys.modules[module.__name__] = module
    cloudpickle.register_pickle_by_value(module)  # a worker could not import it
    try:
        exec(compile(source, file, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(
            f"{file}: {''.join(traceback.format_exception(error, limit=-1))}"
        ) from None
    return module, hashlib.sha256(source).hexdigest()[:16]
