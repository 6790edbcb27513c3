"""Runs users' Python files: families, elementwise ops and references."""

import hashlib
import sys
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path

import cloudpickle
import numpy as np

from gemmery.errors import InputError
from gemmery.files import digest
from gemmery.plugins import imports, reads

_DEEPEST_CONTAINER = 4


def load_module(file: Path) -> tuple[types.ModuleType, str]:
    """Run a file. Return its module, and a hash of its source and of all that it read."""
    module = types.ModuleType(f"gemmery_plugin_{file.parent.name}_{file.stem}")
    module.__file__, module.__package__ = str(file), imports.OWN_FOLDER
    sys.modules[module.__name__] = module
    imports.install()
    try:
        with reads.recorded() as read:
            exec(imports.compile_source(file), module.__dict__)
            imports.note_mentions(file)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    except Exception as error:
        raise InputError(
            f"{file}: {''.join(traceback.format_exception(error, limit=-1))}"
        ) from None
    finally:
        imports.forget_users_modules()
    modules = _users_modules(module)
    for each in modules:
        cloudpickle.register_pickle_by_value(each)  # a worker could not import it
    # The hash holds no path, so a workspace that is moved keeps its verdicts.
    return module, digest(list(read.values()), [list(_numbers(vars(m))) for m in modules])[:16]


def _users_modules(first: types.ModuleType) -> list[types.ModuleType]:
    """List `first` and the user's other loaded modules that its variables lead to."""
    found = [first]
    for module in found:
        for value in list(vars(module).values()):
            is_module = isinstance(value, types.ModuleType)
            name = getattr(value, "__name__" if is_module else "__module__", "")
            home = sys.modules.get(str(name))
            if home is not None and home not in found and imports.is_users(home):
                found.append(home)
    return found


def _numbers(value: object, depth: int = 0) -> Iterator[str]:
    """Yield the numbers in a module's variables, which may come from reads that went unrecorded."""
    if isinstance(value, int | float | complex | np.number):
        yield repr(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield hashlib.sha256(value.tobytes()).hexdigest()
    elif isinstance(value, list | tuple) and depth < _DEEPEST_CONTAINER:
        yield from (number for item in value for number in _numbers(item, depth + 1))
    elif isinstance(value, Mapping) and depth < _DEEPEST_CONTAINER:
        items = (value[key] for key in sorted(value, key=str) if not str(key).startswith("__"))
        yield from (number for item in items for number in _numbers(item, depth + 1))
