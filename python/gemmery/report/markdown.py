"""A comparison in Markdown, short enough for a pull request's comment."""

import re
from collections.abc import Iterable, Iterator

from gemmery.compare.verdicts import BROKEN
from gemmery.report.changes import Changes, Section

_LONGEST_TABLE = 25_000  # GitHub takes 65,536 characters in a comment, which has two tables.


def render_markdown(changes: Changes, title: str) -> str:
    paragraphs = [
        f"## {_code(title)} against {_code(changes.against)}",
        f"**{changes.conclusion}**",
        *(
            f"Warning: the {what} differs. It was {_code(before)}, and is now {_code(after)}."
            for what, before, after in changes.differences
        ),
        *changes.notes,
    ]
    for section in changes.sections:
        paragraphs += [section.summary, "\n".join(_table(section))]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _code(text: str) -> str:
    """Put text in a code span, where it cannot become markup, a link or a mention."""
    text = " ".join(text.split())
    if "`" not in text:
        return text and f"`{text}`"
    fence = "`" + max(re.findall("`+", text))
    return f"{fence} {text} {fence}"


def _line(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _table(section: Section) -> Iterator[str]:
    if not section.rows:
        return
    yield _line(column.heading for column in section.columns)
    yield _line("---:" if column.figure else "---" for column in section.columns)
    length = 0
    for shown, row in enumerate(section.rows):
        verdict = f"**{row[0]}**" if row[0] in BROKEN else row[0]
        cells = zip(section.columns, (verdict, *row[1:]), strict=True)
        line = _line(_code(cell) if column.quoted else cell for column, cell in cells)
        length += len(line) + 1
        if length > _LONGEST_TABLE:
            yield f"\n...and {len(section.rows) - shown} more, in the report."
            return
        yield line
