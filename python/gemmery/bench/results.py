"""The files that a sweep's measurements are published in: results.csv, best.csv and run.json."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gemmery.bench.contests import Contest, Entry, Task
from gemmery.bench.devices.device import DeviceInfo
from gemmery.bench.method import FAILURES, METHOD_VERSION, METHODS, Inputs, Status
from gemmery.errors import BuildError
from gemmery.files import write_atomically

RESULTS_FORMAT = 1
Row = Mapping[str, str]
Reproduce = Callable[[Task, Entry], str]  # the command that shows a failure again

RESULT_COLUMNS = (
    "kernel", "problem_idx", "M", "N", "K", "device", "latency_ms", "tflops", "non_zero", "max_rel",
    "verified", "status", "detail", "options", "name", "group", "dtype", "layout", "samples",
    "spread", "clock_mhz", "final_ms", "barred", "cost", "registers", "shared_bytes", "spill_bytes",
    "driver", "compiler", "library_sha256", "format", "operation", "sizes", "family", "parameters",
    "reproduce",
)  # fmt: skip
BEST_COLUMNS = (
    "M", "N", "K", "kernel", "latency_ms", "tflops", "baseline", "baseline_ms", "speedup",
    "options", "problem_idx", "name", "group", "dtype", "layout", "flops", "bytes", "samples",
    "spread", "baseline_spread", "clock_mhz", "device", "detail", "format", "operation", "sizes",
)  # fmt: skip


@dataclass(frozen=True)
class ResultFiles:
    folder: Path

    @property
    def results(self) -> Path:
        return self.folder / "results.csv"

    @property
    def best(self) -> Path:
        return self.folder / "best.csv"

    @property
    def run(self) -> Path:
        return self.folder / "run.json"

    def read_run(self) -> dict[str, Any]:
        run: dict[str, Any] = json.loads(self.run.read_bytes())
        return run

    def write(
        self,
        contests: Sequence[Contest],
        device: DeviceInfo,
        compiler: str,
        inputs: Inputs,
        revision: int,
        reproduce: Reproduce,
    ) -> None:
        shared = {
            "device": device.model,
            "driver": device.driver,
            "compiler": compiler,
            "format": RESULTS_FORMAT,
        }
        rows = (shared | row for contest in contests for row in _result_rows(contest, reproduce))
        write_atomically(self.results, to_csv(RESULT_COLUMNS, rows))
        write_atomically(self.best, to_csv(BEST_COLUMNS, (shared | _best_row(c) for c in contests)))
        screens = [
            entry.screen for contest in contests for entry in contest.entries if entry.screen
        ]
        baselines = [contest.baseline for contest in contests if contest.baseline]
        run = {
            "format": RESULTS_FORMAT,
            "device": {k: v for k, v in asdict(device).items() if k not in ("lock_key", "ordinal")},
            "compiler": compiler,
            "method": {"version": METHOD_VERSION, **asdict(METHODS[device.kind]), **asdict(inputs)},
            "failures": _failures(contests, reproduce),
            "barred": {
                e.built.kernel.name: e.barred for c in contests for e in c.entries if e.barred
            },
            "try_again": not all(result.is_final for result in (*screens, *baselines)),
            "journal_revision": revision,
        }
        write_atomically(self.run, json.dumps(run, indent=2) + "\n")


def to_csv(columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(columns)
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
        return "'" + value  # or a spreadsheet would run it as a formula
    return value


def read_rows(path: Path, columns: Sequence[str]) -> list[Row]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows: list[Row] = list(csv.DictReader(file, strict=True))
    except (UnicodeDecodeError, csv.Error) as error:
        raise BuildError(f"{path} is damaged: {error}") from None
    for line, row in enumerate(rows, start=2):
        version = row.get("format") or ""
        if version.isdecimal() and int(version) > RESULTS_FORMAT:
            raise BuildError(f"{path} has format {version}; upgrade Gemmery to read it")
        required = columns[: columns.index("format")]
        if not version.isdecimal() or any(row.get(column) is None for column in required):
            raise BuildError(f"{path}: line {line} is not a whole row of Gemmery's results")
    return [_with_later_columns(row, columns) for row in rows]


def _with_later_columns(row: Row, columns: Sequence[str]) -> Row:
    """The columns after `format` are absent from older files, which hold only plain GEMMs."""
    plain = {"operation": "gemm", "sizes": f"{row['M']}x{row['N']}x{row['K']}"}
    return {**row, **{c: plain.get(c, "") for c in columns if row.get(c) is None}}


def _problem_cells(task: Task) -> dict[str, object]:
    problem, case = task.problem, task.case
    sizes = {"M": case.m, "N": case.n, "K": case.k, "dtype": case.dtype, "layout": case.layout}
    sizes |= {"operation": task.operation.name, "sizes": case.sizes}
    return {"problem_idx": task.index, "name": problem.name, "group": problem.group, **sizes}


def _tflops(task: Task, latency_ms: float | None) -> float | None:
    return task.operation.flops(task.case) / latency_ms / 1e9 if latency_ms else None


def _result_rows(contest: Contest, reproduce: Reproduce) -> Iterator[dict[str, object]]:
    problem = _problem_cells(contest.task)
    for entry in contest.entries:
        assert entry.screen is not None
        yield {
            **problem,
            **vars(entry.screen),
            **vars(entry.built.resources),
            "kernel": entry.built.kernel.name,
            "options": entry.options,
            "family": entry.built.kernel.family.name,
            "parameters": " ".join(f"{k}={v}" for k, v in entry.built.kernel.parameters.items()),
            "tflops": _tflops(contest.task, entry.screen.latency_ms),
            "verified": entry.screen.status == Status.OK,
            "final_ms": entry.final and entry.final.latency_ms,
            "barred": entry.barred,
            "library_sha256": entry.built.sha256,
            "reproduce": reproduce(contest.task, entry) if entry.screen.status in FAILURES else "",
        }


def _best_row(contest: Contest) -> dict[str, object]:
    task, winner, baseline = contest.task, contest.winner, contest.baseline
    row = _problem_cells(task)
    row |= {
        "flops": task.operation.flops(task.case),
        "bytes": task.operation.bytes_moved(task.case),
    }
    if winner is None or winner.final is None or winner.final.latency_ms is None:
        reasons = (e.barred or e.screen.detail for e in contest.entries if e.screen)
        return row | {"detail": next(reasons, "no kernel is selected for it")}
    row |= vars(winner.final) | {"kernel": winner.built.kernel.name, "options": winner.options}
    row["tflops"] = _tflops(task, winner.final.latency_ms)
    if baseline is not None and baseline.latency_ms is None:
        row["detail"] = f"the baseline failed: {baseline.detail}"
    elif baseline is not None and baseline.latency_ms is not None:
        row["baseline"] = contest.baseline_name
        row |= {"baseline_ms": baseline.latency_ms, "baseline_spread": baseline.spread}
        row["speedup"] = baseline.latency_ms / winner.final.latency_ms
    return row


def _failures(contests: Sequence[Contest], reproduce: Reproduce) -> list[dict[str, Any]]:
    """One for each kernel and kind of failure, with its first cause."""
    failures: dict[tuple[str, str], dict[str, Any]] = {}
    for contest in contests:
        for entry in contest.entries:
            if entry.screen and entry.screen.status in FAILURES:
                name, status = entry.built.kernel.name, entry.screen.status
                first = {
                    "problem": str(contest.task.case),
                    "options": entry.options,
                    "detail": entry.screen.detail,
                    "reproduce": reproduce(contest.task, entry),
                }
                failure = failures.setdefault(
                    (name, status), {"kernel": name, "status": status, "rows": 0, **first}
                )
                failure["rows"] += 1
    return list(failures.values())
