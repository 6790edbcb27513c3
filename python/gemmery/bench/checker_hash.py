"""A verdict belongs to the code that gave it, so that code's hash is part of the journal's keys."""

import functools
import hashlib

from gemmery.contracts.operation import Operation
from gemmery.files import digest
from gemmery.locations import PACKAGE, VERIFIER_SOURCE

# The shipped operations' references and tolerances, and all that applies them. The baselines lie
# one folder deeper, and judge nothing.
_JUDGING_CODE = (
    "operations/*.py", "operations/*/*.py", "contracts/*.py", "bench/verification/*.py",
    "bench/devices/*.py", "bench/workload.py", "bench/timer.py", "runtime/dtypes.py",
    "calls/gemm_abi.py", "calls/preshuffle.py", "quantization/*.py",
)  # fmt: skip


@functools.cache
def _verifier_digest() -> str:
    paths = [path for pattern in _JUDGING_CODE for path in sorted(PACKAGE.glob(pattern))]
    paths += [VERIFIER_SOURCE, *sorted(VERIFIER_SOURCE.with_suffix("").iterdir())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def checker_hash_of(operation: Operation) -> str:
    return digest(operation.name, operation.source_digest, _verifier_digest())[:32]
