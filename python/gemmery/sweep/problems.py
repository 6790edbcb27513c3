"""Reads problem lists from CSV, JSON, YAML, another tool's log, or inline sizes.

The operation's signature names the sizes and parses the other tools' logs.
"""

import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from gemmery.contracts.cases import Case, Shape
from gemmery.contracts.signature import Signature
from gemmery.errors import InputError
from gemmery.files import user_path
from gemmery.sweep.documents import Entry, read_document, read_text
from gemmery.sweep.records import LABELS, Demand, RecordReader
from gemmery.sweep.tables import Columns, cells_of, find_header, read_table

MOST_PROBLEMS = 10_000
MOST_MEMBERS = 65_536  # the largest batch, and the most groups
_LARGEST_SIZE = 2**31 - 1
_INLINE = re.compile(r"\s*-?[\d.]+\s*([xX×@,;][-+@\d.,;\sxX×]*(:\w+\b[-+@\d.,;\sxX×]*)*)?")  # noqa: RUF001


@dataclass(frozen=True)
class Problem:
    extents: Shape  # in the order of the signature's sizes
    batch: int = 1
    groups: tuple[Shape, ...] = ()
    pins: tuple[tuple[str, int], ...] = ()  # run-time options that every candidate must have
    name: str = field(default="", compare=False)
    group: str = field(default="", compare=False)
    demand: Demand = field(default_factory=Demand)
    count: int = field(default=1, compare=False)  # how often a model runs it

    def case(self, signature: Signature, dtype: str, layout: str) -> Case:
        fusion = signature.formats.fusion(dict(self.demand.needs))
        extents = self.extents[: len(signature.sizes)]  # A variant may lack the last sizes.
        return Case(dtype, layout, signature.sizes, extents, self.batch, self.groups, fusion=fusion)


def read_problems(
    entry: Entry, folder: Path, signature: Signature, note: Callable[[str], None] = lambda _: None
) -> tuple[Problem, ...]:
    """Read problems from a list, from inline sizes, or from a file relative to `folder`.

    `note` is called with a line about anything that was ignored or could be misread.
    """
    records = RecordReader(signature)
    if not isinstance(entry.value, str) or _is_inline(entry.value, folder):
        problems = _listed(entry, signature, records)
    elif not (path := folder / user_path(entry.text())).exists():
        raise entry.error(
            f"there is no file {str(path)!r}; give a file, or sizes as in {_example(signature)}"
        )
    elif path.suffix.lower() in (".json", ".yaml", ".yml"):
        entry = _list_in(read_document(path), records)
        problems = _listed(entry, signature, records)
    else:
        entry = Entry("", str(path))
        problems = (_problem(*row, signature, records) for row in _rows(path, signature, records))
    distinct = _collect(entry, problems)
    for line in records.notes(entry.source):
        note(line)
    return distinct


def _list_in(document: Entry, records: RecordReader) -> Entry:
    """Find the list of problems, which is the whole document or its key `problems`."""
    if not isinstance(document.value, dict) or "problems" not in (fields := document.fields()):
        return document
    for key in fields:
        if key not in ("problems", "description"):
            records.ignore_outside(key)
    return fields["problems"]


def _is_inline(text: str, folder: Path) -> bool:
    """Whether the text is sizes rather than a file's name. An existing file `123` is a file."""
    return bool(_INLINE.fullmatch(text)) and not (text.isdecimal() and (folder / text).is_file())


def _collect(origin: Entry, problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Merge equal problems into the first of them, and add up their counts."""
    distinct: Counter[Problem] = Counter()
    for problem in problems:
        distinct[problem] += problem.count
        if len(distinct) > MOST_PROBLEMS:
            raise origin.error(f"there are more problems than the limit of {MOST_PROBLEMS:,}")
    if not distinct:
        raise origin.error("there are no problems")
    return tuple(replace(problem, count=count) for problem, count in distinct.items())


def _needed(signature: Signature) -> list[str]:
    return [size for size in signature.sizes if size not in signature.size_defaults]


def _spelled(sizes: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(sizes[:-1]), sizes[-1])))


def _example(signature: Signature) -> str:
    return "x".join(["16", *["4096"] * (len(_needed(signature)) - 1)])


def _listed(entry: Entry, signature: Signature, records: RecordReader) -> Iterator[Problem]:
    for item in entry.items():
        if not isinstance(item.value, str):
            cells = item.fields().values()
            yield _problem(item, dict(zip(item.value, cells, strict=True)), signature, records)
            continue
        for text in filter(str.strip, re.split("[,;]", item.value)):
            sizes, *words = text.split(":")
            inline = Entry(sizes, item.source, f"{item.path} {text:.60}".strip())
            try:
                needs = signature.formats.needs_of(words) if words else {}
            except ValueError as error:
                raise inline.error(str(error)) from None
            demand = Demand(needs=tuple(sorted(needs.items())), source=item.source)
            yield replace(_inline(inline, signature), demand=demand)


def _inline(entry: Entry, signature: Signature) -> Problem:
    """Parse sizes joined by x. `@COUNT` makes a batch, and `+` joins the groups of one problem."""

    def part(text: object) -> Entry:
        return Entry(text, entry.source, entry.path)

    sizes, batched, count = entry.value.partition("@")
    shapes = [re.split("[xX×]", shape) for shape in sizes.split("+")]  # noqa: RUF001
    needed = _needed(signature)
    if any(not len(needed) <= len(shape) <= len(signature.sizes) for shape in shapes):
        form = ("x" if max(map(len, needed)) == 1 else " x ").join(needed)
        raise entry.error(f"{entry.value!r:.60} is not {form}, as in {_example(signature)}")
    batch = part(count).positive_number(MOST_MEMBERS) if batched else 1
    if len(shapes) > 1:
        return replace(_grouped(part(shapes), signature), batch=batch)
    named = zip(shapes[0], signature.sizes, strict=False)
    given = [_size(part(text), signature.size_defaults.get(size)) for text, size in named]
    return Problem(
        (*given, *map(signature.size_defaults.__getitem__, signature.sizes[len(given) :])), batch
    )


def _size(entry: Entry, default: int | None, most: int = _LARGEST_SIZE) -> int:
    """Read a size. It may be 0 only if that is its default, as a padding's is."""
    return 0 if default == 0 and entry.whole_number() == 0 else entry.positive_number(most)


def _grouped(entry: Entry, signature: Signature) -> Problem:
    """Read a grouped problem. A group's first size is its number of rows, which may be 0."""
    groups = []
    for group in entry.items():
        if len(group.items()) != len(signature.sizes):
            raise group.error(f"a group is [{', '.join(signature.sizes)}]")
        first, *others = group.items()
        rows = first.whole_number() and first.positive_number(_LARGEST_SIZE)
        groups.append((rows, *(size.positive_number(_LARGEST_SIZE) for size in others)))
    total = sum(group[0] for group in groups)
    if not 0 < total <= _LARGEST_SIZE or len(groups) > MOST_MEMBERS:
        raise entry.error(f"{len(groups):,} groups with {total:,} rows in all cannot be a problem")
    largest = tuple(map(max, zip(*groups, strict=True)))
    return Problem((total, *largest[1:]), groups=tuple(groups))


def _problem(
    origin: Entry, cells: Mapping[str, Entry], signature: Signature, records: RecordReader
) -> Problem:
    given, demand = records.read(origin, cells)

    def count(key: str, default: int | None, most: int) -> int:
        if key not in given:
            return default or 0
        # A row that no kernel can serve is only reported, so its sizes need not be valid.
        return given[key].whole_number() if demand.obstacle else _size(given[key], default, most)

    if "groups" in given and "groups" not in signature.sizes:
        problem = _grouped(given["groups"], signature)
    elif missing := [size for size in _needed(signature) if size.lower() not in given]:
        needed = _spelled(_needed(signature))
        raise origin.error(f"{', '.join(missing)} is missing; a problem needs {needed}")
    else:
        defaults = signature.size_defaults
        sizes = (count(s.lower(), defaults.get(s), _LARGEST_SIZE) for s in signature.sizes)
        problem = Problem(tuple(sizes))
    pins = tuple((key, given[key].positive_number()) for key in signature.pins if key in given)
    name, group = (given[key].text() if key in given else "" for key in LABELS)
    batch = count("batch_count", 1, MOST_MEMBERS)
    calls = given["count"].whole_number() if "count" in given else 1
    return replace(
        problem, pins=pins, name=name, group=group, batch=batch, demand=demand, count=calls
    )


def _rows(
    path: Path, signature: Signature, records: RecordReader
) -> Iterable[tuple[Entry, Mapping[str, Entry]]]:
    """Read rows from a known tool's log, or else from a table."""
    lines = io.StringIO(read_text(path), newline=None).readlines()
    source, needed = str(path), _needed(signature)
    columns = Columns(records.known_as, [size.lower() for size in needed], records.columns)
    header = find_header(source, lines, columns)
    try:
        logged = signature.formats.log_records(lines, has_header=header is not None)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    if logged is not None:
        rows = ((Entry("", source, f"line {number}"), record) for number, record in logged)
        return ((row, cells_of(row, record)) for row, record in rows)
    if header is None:
        raise InputError(
            f"{path}: no header names the columns {_spelled(needed)}, "
            "between commas, semicolons or tabs"
        )
    return read_table(source, lines, header, columns)
