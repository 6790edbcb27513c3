"""Makes a case's call on a library, in a process that may crash, and judges what comes back."""

import faulthandler
import multiprocessing
import sys

import ml_dtypes
import numpy as np

import gemmery

TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
RIGHT, WRONG, REFUSED = "right", "wrong", "refused"
_EXIT_STATUS = {RIGHT: 0, WRONG: 3, REFUSED: 4}


def _placed(values, shape, dtype):
    """An array at an odd multiple of 16 bytes, with other values before and after it."""
    values = np.resize(np.asarray(values).astype(dtype), shape)
    memory = np.full(values.nbytes + 256, 0x42, np.uint8)
    start = 64 + (16 - memory.ctypes.data) % 64
    array = memory[start : start + values.nbytes].view(dtype).reshape(shape)
    array[...] = values
    return array


def _tensor(argument, given, random):
    shape = [given.get(extent, extent) for extent in argument["shape"]]
    if argument["role"] == "out":
        values = 77
    elif argument["name"] in given:
        values = given[argument["name"]]
    elif argument["dtype"] in TYPES:
        values = random.normal(size=shape)
    else:
        values = random.integers(0, given.get(argument.get("fill", {}).get("below"), 100), shape)
    return _placed(values, shape, TYPES.get(argument["dtype"], argument["dtype"]))


def _agree(found, expected):
    """Floats may be off by 0.1%, which is far more than any right kernel here needs."""
    expected = np.asarray(expected).astype(found.dtype)
    if found.dtype.kind in "iu":
        return np.array_equal(found, expected)
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    return np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()


def _is_right_once(library, case, given, random):
    described = [each for each in case.arguments if isinstance(each, dict)]
    numbers = {a["name"]: given.get(a["name"], a["value"]) for a in described if "value" in a}
    roles = {a["name"]: a["role"] for a in described if "shape" in a}
    tensors = {a["name"]: _tensor(a, given, random) for a in described if "shape" in a}
    before = {n: x.astype(x.dtype if x.dtype.kind in "iu" else float) for n, x in tensors.items()}
    known, code = given | numbers | before, case.reference.__code__
    results = case.reference(*(known[name] for name in code.co_varnames[: code.co_argcount]))
    results = iter(results if isinstance(results, tuple) else [results])
    expected = {name: before[name] if roles[name] == "in" else next(results) for name in tensors}
    library.run(case.name, *tensors.values(), **numbers)
    return all(_agree(tensors[name], expected[name]) for name in tensors)


def _call_twice(path, case, witness):
    faulthandler.disable()
    library, random = gemmery.load(path), np.random.default_rng(0)
    try:
        right = all(_is_right_once(library, case, case.problem | witness, random) for _ in range(2))
    except (gemmery.UnsupportedError, gemmery.OperandError) as error:
        print(error)
        sys.exit(_EXIT_STATUS[REFUSED])
    sys.exit(_EXIT_STATUS[RIGHT if right else WRONG])


def outcome(path, case, witness):
    """RIGHT, WRONG or REFUSED. A crash is WRONG, and an error in this file fails the test."""
    process = multiprocessing.get_context("fork").Process(
        target=_call_twice, args=(path, case, witness)
    )
    process.start()
    process.join()
    if process.exitcode < 0:
        return WRONG
    return {status: name for name, status in _EXIT_STATUS.items()}[process.exitcode]
