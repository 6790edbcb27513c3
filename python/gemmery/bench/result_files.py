"""Writes a sweep's rankings as results.csv, best.csv and run.json."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from gemmery.bench.method import METHOD_VERSION, Inputs
from gemmery.bench.rankings import Outcome, Ranking, Task
from gemmery.contracts.device import DeviceInfo
from gemmery.files import write_atomically
from gemmery.results.files import BEST_COLUMNS, RESULT_COLUMNS, RESULTS_FORMAT, ResultFiles, to_csv
from gemmery.results.measurement import FAILURES, Status

_UNPUBLISHED_DEVICE_FIELDS = ("lock_key", "ordinal", "method", "visibility", "bench")
Reproduce = Callable[[Task, Outcome], str]  # gives the command that reproduces a failure


def publish(
    files: ResultFiles,
    rankings: Sequence[Ranking],
    device: DeviceInfo,
    compiler: str,
    inputs: Inputs,
    revision: int,
    reads: Mapping[str, str],
    reproduce: Reproduce,
    search: Mapping[str, Any] | None = None,
) -> None:
    shared = {
        "device": device.model,
        "driver": device.driver,
        "compiler": compiler,
        "format": RESULTS_FORMAT,
        "timing": inputs.timing,
    }
    rows = (shared | row for ranking in rankings for row in _result_rows(ranking, reproduce))
    sizes = [_size_column(size) for ranking in rankings for size in ranking.task.case.names]
    for path, columns, its_rows in (
        (files.results, RESULT_COLUMNS, rows),
        (files.best, BEST_COLUMNS, (shared | _best_row(ranking) for ranking in rankings)),
    ):
        write_atomically(path, to_csv(list(dict.fromkeys([*columns, *sizes])), its_rows))
    screens = [
        outcome.screen for ranking in rankings for outcome in ranking.outcomes if outcome.screen
    ]
    baselines = [ranking.baseline for ranking in rankings if ranking.baseline]
    run = {
        "format": RESULTS_FORMAT,
        "device": {k: v for k, v in asdict(device).items() if k not in _UNPUBLISHED_DEVICE_FIELDS},
        "compiler": compiler,
        "method": {"version": METHOD_VERSION, **asdict(device.method), **asdict(inputs)},
        "failures": _failures(rankings, reproduce),
        "barred": {e.built.kernel.name: e.barred for c in rankings for e in c.outcomes if e.barred},
        "all_barred": [str(ranking.task.case) for ranking in rankings if _all_barred(ranking)],
        "try_again": not all(result.is_final for result in (*screens, *baselines)),
        "journal_revision": revision,
        **({"reads": dict(sorted(reads.items()))} if reads else {}),
        **({"search": search} if search else {}),
    }
    write_atomically(files.run, json.dumps(run, indent=2) + "\n")


def _all_barred(ranking: Ranking) -> bool:
    """Whether kernels passed on the problem, but all of them are barred."""
    ran = any(each.screen and each.screen.status == Status.OK for each in ranking.outcomes)
    return ran and not ranking.eligible


def _size_column(size: str) -> str:
    """Name a size's column. Every file has M, N and K; other sizes are appended."""
    if size.upper() in RESULT_COLUMNS:
        return size.upper()
    return f"size_{size}" if size in (*RESULT_COLUMNS, *BEST_COLUMNS) else size


def _problem_cells(task: Task) -> dict[str, object]:
    problem, case = task.problem, task.case
    return {
        **{_size_column(size): extent for size, extent in case.by_name.items()},
        "problem_idx": task.index,
        "name": problem.name,
        "group": problem.group,
        "dtype": case.dtype,
        "layout": case.layout,
        "operation": task.operation.name,
        "sizes": case.sizes,
    }


def _tflops(task: Task, latency_ms: float | None) -> float | None:
    return task.operation.flops(task.case) / latency_ms / 1e9 if latency_ms else None


def _result_rows(ranking: Ranking, reproduce: Reproduce) -> Iterator[dict[str, object]]:
    problem = _problem_cells(ranking.task)
    for outcome in ranking.outcomes:
        assert outcome.screen is not None
        yield {
            **problem,
            **vars(outcome.screen),
            **vars(outcome.built.resources),
            "kernel": outcome.built.kernel.name,
            "options": outcome.options,
            "family": outcome.built.kernel.family.name,
            "parameters": " ".join(f"{k}={v}" for k, v in outcome.built.kernel.parameters.items()),
            "tflops": _tflops(ranking.task, outcome.screen.latency_ms),
            "verified": outcome.screen.status == Status.OK,
            "final_ms": outcome.final and outcome.final.latency_ms,
            "barred": outcome.barred,
            "library_sha256": outcome.built.sha256,
            "reproduce": reproduce(ranking.task, outcome)
            if outcome.screen.status in FAILURES
            else "",
        }


def _best_row(ranking: Ranking) -> dict[str, object]:
    task, winner, baseline = ranking.task, ranking.winner, ranking.baseline
    row = _problem_cells(task)
    row |= {
        "count": task.problem.count,
        "flops": task.operation.flops(task.case),
        "bytes": task.operation.bytes_moved(task.case),
    }
    if winner is None or winner.final is None or winner.final.latency_ms is None:
        return row | {"detail": _why_no_winner(ranking)}
    row |= vars(winner.final) | {"kernel": winner.built.kernel.name, "options": winner.options}
    row["tflops"] = _tflops(task, winner.final.latency_ms)
    if baseline is not None and baseline.latency_ms is None:
        row["detail"] = f"the baseline failed: {baseline.detail}"
    elif baseline is not None and baseline.latency_ms is not None:
        row["baseline"] = ranking.baseline_name
        row |= {"baseline_ms": baseline.latency_ms, "baseline_spread": baseline.spread}
        row["speedup"] = baseline.latency_ms / winner.final.latency_ms
    return row


def _why_no_winner(ranking: Ranking) -> str:
    """Explain the lack of a winner, preferring a failure on this problem to one on another."""
    screens = [(outcome.screen, outcome.barred) for outcome in ranking.outcomes if outcome.screen]
    reasons = [f"{s.status}: {s.detail}" for s, _ in screens if s.status in FAILURES]
    reasons += [f"barred, as {why}" for s, why in screens if why and s.status == Status.OK]
    reasons += [screen.detail for screen, _ in screens]
    return reasons[0] if reasons else "no kernel is selected for it"


def _failures(rankings: Sequence[Ranking], reproduce: Reproduce) -> list[dict[str, Any]]:
    """List one entry for each kernel and failure status, with its first cause."""
    failures: dict[tuple[str, str], dict[str, Any]] = {}
    for ranking in rankings:
        for outcome in ranking.outcomes:
            if outcome.screen and outcome.screen.status in FAILURES:
                name, status = outcome.built.kernel.name, outcome.screen.status
                first = {
                    "problem": str(ranking.task.case),
                    "options": outcome.options,
                    "detail": outcome.screen.detail,
                    "reproduce": reproduce(ranking.task, outcome),
                }
                failure = failures.setdefault(
                    (name, status), {"kernel": name, "status": status, "rows": 0, **first}
                )
                failure["rows"] += 1
    return list(failures.values())
