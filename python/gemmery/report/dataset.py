"""The results, packed by column for the report's scripts."""

import base64
import gzip
import json
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from gemmery.compare.timings import Problem
from gemmery.compare.verdicts import Comparison, is_newly_broken, sample_between
from gemmery.report.cells import abbreviations, declining_rule, problem_labels
from gemmery.results.files import Row

Key = TypeVar("Key", bound=Hashable)
# For each family, the default of each run-time option. A row spells only the options that differ.
OptionDefaults = Mapping[str, Mapping[str, object]]

_SETTING = re.compile(r"(\w+)=(.*?)(?= \w+=|$)")  # A value may hold spaces, as `unsigned int` does.
_LONGEST_HEADING = 36


def pack_results(
    results: Sequence[Row],
    best: Sequence[Row],
    comparison: Comparison | None,
    defaults: OptionDefaults,
) -> str:
    """Return gzipped JSON in base64, which is small and cannot end the element that holds it."""
    problems = [Problem.of(row) for row in results]
    data = {
        "kernel": _kernels(results),
        "options": _options(results, defaults),
        "problem": _problems(results, problems, best),
    }
    cells = {name: [row[name] for row in results] for name in next(iter(results), ()) if name}
    cells.setdefault("declined_by", [declining_rule(row) for row in results])
    if comparison:
        cells = _comparison_columns(results, problems, comparison) | cells
    columns = {name: _packed(own, data) for name, own in cells.items()}
    text = json.dumps({**data, "columns": columns}, separators=(",", ":"))
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _coded(column: Iterable[Key], first: Iterable[Key] = ()) -> dict[str, list[Any]]:
    """Dictionary-encode a column: each distinct value once, and an index for each row."""
    indices = {value: index for index, value in enumerate(first)}
    codes = [indices.setdefault(value, len(indices)) for value in column]
    return {"values": list(indices), "codes": codes}


def _packed(cells: list[str], keys: Mapping[str, Mapping[str, list[Any]]]) -> Mapping[str, Any]:
    """Encode a column. Where the problem or the kernel decides it, it borrows their indices."""
    for name in ("problem", "kernel"):
        codes = keys[name]["codes"]
        by_code = dict(zip(codes, cells, strict=True))
        if list(map(by_code.get, codes)) == cells:
            values = [by_code.get(code, "") for code in range(len(keys[name]["values"]))]
            return {"by": name, "values": values}
    return {"by": "row", "values": cells} if len(set(cells)) > len(cells) / 2 else _coded(cells)


def _kernels(results: Sequence[Row]) -> dict[str, list[Any]]:
    column = _coded(row["kernel"] for row in results)
    column["values"] = [
        {
            "name": name,
            "family": row["family"] or row["operation"],
            "settings": dict(_SETTING.findall(row["parameters"])),
        }
        for name, row in {row["kernel"]: row for row in results}.items()
    ]
    return column


def _options(results: Sequence[Row], defaults: OptionDefaults) -> dict[str, list[Any]]:
    def entry(family: str, spelled: str) -> dict[str, object]:
        own, given = defaults.get(family, {}), dict(_SETTING.findall(spelled))
        # The C ABI spells a switch as 0 or 1. The report shows it as it shows a parameter.
        switches = {n: bool(int(v)) for n, v in given.items() if isinstance(own.get(n), bool)}
        values = {**own, **given, **switches}
        return {
            "text": spelled,
            "settings": {name: str(value) for name, value in values.items()},
            "on": [n for n, v in values.items() if (v if isinstance(v, bool) else n in given)],
        }

    column = _coded((row["family"], row["options"]) for row in results)
    column["values"] = [entry(*key) for key in column["values"]]
    return column


def _problems(
    results: Sequence[Row], problems: Sequence[Problem], best: Sequence[Row]
) -> dict[str, list[Any]]:
    """Number the problems in the order of best.csv, which the table of winners has too."""
    winners = {Problem.of(row): row for row in best}
    column = _coded(problems, first=winners)
    winning_rows = {
        problem: index
        for index, (problem, row) in enumerate(zip(problems, results, strict=True))
        if (winner := winners.get(problem))
        and (row["kernel"], row["options"]) == (winner["kernel"], winner["options"])
    }
    labels, headings = problem_labels(column["values"], brief=True), _headings(column["values"])
    short = abbreviations(labels.values())
    column["values"] = [
        {
            "label": labels[problem],
            "short": short[labels[problem]],
            "heading": headings[problem],
            "kind": " ".join(filter(None, problem[:3])),
            "best": winners.get(problem, {}),
            "winner": winning_rows.get(problem),
        }
        for problem in column["values"]
    ]
    return column


def _headings(problems: Sequence[Problem]) -> dict[Problem, str]:
    """Name each problem briefly, but apart from the others in its heat map."""
    headings: dict[Problem, str] = {}
    for kind in {problem[:3] for problem in problems}:
        labels = problem_labels((p for p in problems if p[:3] == kind), brief=True)
        uses = Counter(problem.name for problem in labels)
        texts = {p: p.name if p.name and uses[p.name] == 1 else text for p, text in labels.items()}
        short = abbreviations(texts.values(), _LONGEST_HEADING)
        headings |= {problem: short[text] for problem, text in texts.items()}
    return headings


def _comparison_columns(
    results: Sequence[Row], problems: Sequence[Problem], comparison: Comparison
) -> dict[str, list[str]]:
    """Say how each row changed. Where two builds were timed by turns, stored times say nothing."""
    matches = {match.problem: match for match in comparison.matches if match.after}
    columns: dict[str, list[str]] = {"change": [], "change_round": [], "newly_broken": []}
    for problem, row in zip(problems, results, strict=True):
        key, match = (row["kernel"], row["options"]), matches.get(problem)
        old, new = (match.before.get(key), match.after.get(key)) if match else (None, None)
        sample = None if comparison.by_turns else sample_between(old, new)
        both_finalists = old and new and old.final_ms and new.final_ms
        columns["change"].append(f"{math.expm1(sample.change):.4g}" if sample else "")
        columns["change_round"].append(("final" if both_finalists else "screen") if sample else "")
        columns["newly_broken"].append(str(is_newly_broken(old, new)))
    return columns
