"""Checks a release library as linked. It runs in a worker."""

import math
from collections.abc import Sequence
from pathlib import Path

from gemmery.bench.edge_cases import check_edge_case, edge_cases
from gemmery.bench.trials import Entrant, hold_trials, is_plain_gemm
from gemmery.bench.worker import Bench
from gemmery.bench.workload import WrongResult
from gemmery.release.selection import Table
from gemmery.runtime import UnsupportedError
from gemmery.runtime.abi import Binary

_DISPATCHED_CASES = 40


def check_release(bench: Bench, library: Path, tables: Sequence[Table]) -> str | None:
    """What is wrong with it, if anything. For a plain GEMM, dispatch may decline nothing."""
    binary = Binary(str(library))
    try:
        for table in tables:
            _check_table(bench, binary, table)
    except (WrongResult, UnsupportedError) as error:
        return str(error)
    return None


def _check_table(bench: Bench, binary: Binary, table: Table) -> None:
    operation, device = table.operation, bench.device
    entrants: list[Entrant] = [(binary, None, ""), *((binary, *each) for each in table.contestants)]
    cases = operation.trial_cases(table.dtype, table.layout)
    if is_plain_gemm(operation, table.dtype):
        for edge in edge_cases(table.dtype, table.layout, _DISPATCHED_CASES):
            bench.announce(0)
            check_edge_case(device, binary, edge)
        cases = cases[-1:]  # the edge cases do the rest
    if not hold_trials(device, operation, cases, entrants, lambda: bench.announce(0))[0]:
        smallest = min(table.timings, key=lambda case: math.prod(operation.dispatch_shape(case)))
        if not hold_trials(device, operation, [smallest], entrants, lambda: bench.announce(0))[0]:
            raise WrongResult(f"it declines {smallest}, on which it was tuned")
