import itertools

import numpy as np
import pytest

import gemmery
from gemmery.runtime.dtypes import numpy_type
from support import Project

TYPES = ("fp32", "fp16", "bf16")
OPS = {"convert": lambda x: x, "square": lambda x: x * x, "add": lambda x, y: x + y}
EVERY = list(itertools.product(OPS, TYPES, TYPES))
# Each op, each input type and each output type.
SOME = [("convert", "fp32", "bf16"), ("square", "bf16", "fp16"), ("add", "fp16", "fp32")]


def operand(dtype, seed):
    """With every 16-bit pattern, or as many random ones."""
    random = np.random.default_rng(seed)
    bits = (
        random.integers(2**32, size=2**16, dtype=np.uint32)
        if dtype == "fp32"
        else random.permutation(2**16).astype(np.uint16)
    )
    return bits.view(numpy_type(dtype)).reshape(16, 4096)


@pytest.mark.parametrize(
    ("arch", "cases"),
    [("cpu", SOME), ("gfx942", SOME[:2]), pytest.param("sm_90a", EVERY, marks=pytest.mark.gpu)],
)
def test_each_result_is_rounded_once(tmp_path, request, arch, cases):
    project = Project(tmp_path / "project", arch)
    if arch == "gfx942":
        project.use_rocm(request.getfixturevalue("modelled_rocm"))
    patterns = [f"gemm_{source}_rrr_elementwise_{op}_to_{to}_*" for op, source, to in cases]
    project.scons("sweep=elementwise", f"only={','.join(patterns)}", "kernels")
    for (op, source, to), pattern in zip(cases, patterns, strict=True):
        library = gemmery.load(*project.libraries(pattern))
        for columns in (slice(None), slice(3, 4000)):
            inputs = [operand(source, seed)[:, columns] for seed in range(1 + (op == "add"))]
            with np.errstate(all="ignore"):
                expected = OPS[op](*(x.astype(np.float32) for x in inputs)).astype(numpy_type(to))
            found = library.elementwise(op, *inputs, out_dtype=to)
            assert found.dtype == expected.dtype
            assert np.array_equal(
                found.astype(np.float32), expected.astype(np.float32), equal_nan=True
            )
