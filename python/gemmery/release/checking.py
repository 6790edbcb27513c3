"""Checks a release library as linked. It runs in a worker."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gemmery.bench.edge_cases import check_edge_case, edge_cases
from gemmery.bench.worker import Bench
from gemmery.bench.workload import WrongResult
from gemmery.release.selection import Table
from gemmery.runtime import UnsupportedError
from gemmery.runtime.abi import Binary

_DISPATCHED_CASES = 40
_CASES_FOR_EACH_CONTESTANT = 6


def check_release(bench: Bench, library: Path, tables: Sequence[Table]) -> str | None:
    """What is wrong with it, if anything. Dispatch may decline nothing; a forced kernel may."""
    binary = Binary(str(library))
    try:
        for table in tables:
            for edge in edge_cases(table.dtype, table.layout, _DISPATCHED_CASES):
                bench.announce(0)
                check_edge_case(bench.device, binary, edge)
            for seed, (kernel, options) in enumerate(table.contestants, start=1):
                for edge in edge_cases(table.dtype, table.layout, _CASES_FOR_EACH_CONTESTANT, seed):
                    bench.announce(0)
                    with suppress(UnsupportedError):
                        check_edge_case(bench.device, binary, edge, kernel, options)
    except (WrongResult, UnsupportedError) as error:
        return str(error)
    return None
