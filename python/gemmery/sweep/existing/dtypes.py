"""The dtypes that a kernel block may name, and values that depend on the sweep's dtype."""

from collections.abc import Collection

from gemmery.archs import Arch
from gemmery.errors import unknown
from gemmery.runtime.dtypes import DTYPES
from gemmery.sweep.documents import Entry

TENSOR_DTYPES = {name: name for name, dtype in DTYPES.items() if dtype.bits >= 8}
TENSOR_DTYPES |= {DTYPES[name].framework_name: name for name in TENSOR_DTYPES}
TENSOR_DTYPES |= {"float": "fp32", "double": "fp64", "half": "fp16", "int": "int32"}
# By kind of arch, each narrow float's C++ type and the header that has it.
_NARROW_FLOATS = {
    "nvidia": {
        "fp16": ("__half", "cuda_fp16.h"),
        "bf16": ("__nv_bfloat16", "cuda_bf16.h"),
        "e4m3": ("__nv_fp8_e4m3", "cuda_fp8.h"),
        "e5m2": ("__nv_fp8_e5m2", "cuda_fp8.h"),
    },
    "amd": {"fp16": ("__half", "hip/hip_fp16.h"), "bf16": ("__hip_bfloat16", "hip/hip_bf16.h")},
    "cpu": {"fp16": ("_Float16", ""), "bf16": ("__bf16", "")},
}


def one_of(entry: Entry, what: str, allowed: Collection[str]) -> str:
    if (word := entry.text().lower()) not in allowed:
        raise entry.error(unknown(what, entry.text(), allowed))
    return word


def read_dtype(entry: Entry) -> str:
    return TENSOR_DTYPES[one_of(entry, "dtype", TENSOR_DTYPES)]


def cpp_type(dtype: str, arch: Arch) -> tuple[str, str]:
    """Return the type that `dtype` stands for in an entry's template arguments, and its header."""
    plain = "bool" if dtype == "bool" else DTYPES[dtype].storage
    return _NARROW_FLOATS[arch.kind].get(dtype, (plain, ""))


def is_by_dtype(entry: Entry) -> bool:
    return isinstance(entry.value, dict) and not entry.fields().keys().isdisjoint(TENSOR_DTYPES)


def by_dtype(entry: Entry, dtypes: Collection[str]) -> dict[str, Entry]:
    """Give each dtype its value from a mapping keyed by dtype, or else the same value."""
    if not is_by_dtype(entry):
        return dict.fromkeys(dtypes, entry)
    stated = {TENSOR_DTYPES[word]: field for word, field in entry.fields(TENSOR_DTYPES).items()}
    for dtype in (dtype for dtype in dtypes if dtype not in stated):
        raise entry.error(f"it has no value for the dtype {dtype}")
    return {dtype: stated[dtype] for dtype in dtypes}
