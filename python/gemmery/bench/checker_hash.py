"""The hash of the code that checks an operation's kernels.

The journal's keys include it, so kernels are verified and measured again when that code changes.
"""

import functools
import hashlib

from gemmery.contracts.operation import Operation
from gemmery.files import digest
from gemmery.locations import PACKAGE, VERIFIER_SOURCE

# The code that applies any operation's reference and tolerance.
VERIFIER_FILES = (
    "contracts/*.py", "bench/verification/*.py", "bench/devices/*.py", "bench/workload.py",
    "bench/timer.py", "runtime/dtypes.py",
)  # fmt: skip


@functools.cache
def _source_hash(patterns: tuple[str, ...]) -> str:
    paths = [path for each in (*VERIFIER_FILES, *patterns) for path in sorted(PACKAGE.glob(each))]
    paths += [VERIFIER_SOURCE, *sorted(VERIFIER_SOURCE.with_suffix("").iterdir())]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def checker_hash_of(operation: Operation) -> str:
    source_hash = _source_hash(operation.source_files)
    return digest(operation.name, operation.source_digest, source_hash)[:32]
