"""What each operation computes: its operands, reference, tolerance and FLOP count.

A shipped operation is a folder here that defines the folder's name in capitals, as `gemm` defines
`GEMM`. Nothing else has to list it.
"""

import importlib
from pathlib import Path

from gemmery.contracts.operation import Operation

SHIPPED = sorted({file.parent.name for file in Path(__file__).parent.glob("*/*.py")} - {"declared"})


def shipped_operation(name: str) -> Operation:
    """Imports one of the operations in `SHIPPED`."""
    operation: Operation = getattr(importlib.import_module(f"{__name__}.{name}"), name.upper())
    return operation
