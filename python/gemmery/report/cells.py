"""The names and figures that the terminal, the Markdown and the HTML spell alike."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from gemmery.compare.timings import Problem
from gemmery.results.files import Row
from gemmery.results.measurement import FAILURES, Status

_LONGEST_LABEL = 72


def number(cell: str, pattern: str, scale: float = 1) -> str:
    """Format a CSV cell as a number. An empty cell stays empty."""
    return format(float(cell) * scale, pattern) if cell else ""


def kind_of(row: Row) -> tuple[str, str, str]:
    return row["operation"], row["dtype"], row["layout"]


def problem_labels(problems: Iterable[Problem], brief: bool = False) -> dict[Problem, str]:
    """Label each problem with its name, kind and sizes, and its number if another has the same.

    The operation is left out if all problems share it. With `brief`, so are the dtype and layout.
    """
    distinct = list(dict.fromkeys(problems))
    several_operations = len({problem.operation for problem in distinct}) > 1
    several_types = len({(problem.dtype, problem.layout) for problem in distinct}) > 1

    def label(problem: Problem) -> str:
        operation = [problem.operation] if several_operations else []
        types = [problem.dtype, problem.layout] if several_types or not brief else []
        return " ".join(filter(None, (problem.name, *operation, *types, problem.sizes)))

    labels = {problem: label(problem) for problem in distinct}
    uses = Counter(labels.values())
    return {p: text if uses[text] == 1 else f"{text} #{p.number}" for p, text in labels.items()}


def abbreviations(labels: Iterable[str], longest: int = _LONGEST_LABEL) -> dict[str, str]:
    """Shorten long labels, keeping each one's ends and the part that tells it from the others."""
    ordered = sorted(set(labels))
    shared = [len(os.path.commonprefix(pair)) for pair in itertools.pairwise(ordered)]  # noqa: RUF071
    end = (longest - 2) // 3

    def shortened(label: str, differs_at: int) -> str:
        if len(label) <= longest:
            return label
        if differs_at < 2 * end:
            return f"{label[: 2 * end]}…{label[-end:]}"
        if differs_at >= len(label) - 2 * end:
            return f"{label[:end]}…{label[-2 * end :]}"
        return f"{label[:end]}…{label[differs_at - end // 2 :][:end]}…{label[-end:]}"

    places = map(max, [0, *shared], [*shared, 0])
    short = {label: shortened(label, at) for label, at in zip(ordered, places, strict=False)}
    uses = Counter(short.values())
    return {label: text if uses[text] == 1 else label for label, text in short.items()}


def declining_rule(row: Row) -> str:
    """Name the rule by which the kernel declined the problem, if it did."""
    return row["detail"].partition(":")[0] if row["status"] == Status.UNSUPPORTED else ""


def none_ran(best: Row) -> bool:
    """Whether every kernel declined the problem, as opposed to one failing or being barred."""
    return not best["kernel"] and not best["detail"].startswith((*FAILURES, "barred"))


def common_prefix(names: Iterable[str]) -> str:
    """Return up to three words that start every kernel's name, and never a whole name."""
    shared = os.path.commonprefix([name[:-1] for name in names if name])  # noqa: RUF071
    return "".join(f"{word}_" for word in shared.split("_")[:-1][:3])


def counts_flop(row: Row) -> bool:
    return float(row["flops"] or 0) > 0


def rate(row: Row, in_flop: bool) -> str:
    """Spell a winner's rate, in TFLOP/s or in GB/s."""
    if not row["latency_ms"]:
        return ""
    amount = float(row["flops"] or 0) / 1e9 if in_flop else float(row["bytes"] or 0) / 1e6
    return significant(amount / float(row["latency_ms"]))


def significant(value: float) -> str:
    """Spell a rate with at least three significant digits."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def devices_of(best: Sequence[Row]) -> str:
    return " and ".join(dict.fromkeys(row["device"] for row in best if row["device"]))
