"""Parses a sweep file's expressions, which may compare words such as `fp16` as well as numbers."""

import ast
import functools
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from gemmery.calls.expressions import as_cpp, evaluate, names_in
from gemmery.errors import unknown
from gemmery.sweep.documents import Entry

_NAME = re.compile(r"""(?<![\w.])[A-Za-z_]\w*\b(?!\s*\()|'[^']*'|"[^"]*\"""")
_REAL = r"(?:(?:\d+\.\d*|\.\d+)(?:e[+-]?\d{1,3})?|\d+e[+-]?\d{1,3})"
_REAL_LITERAL = re.compile(rf"""(?<![\w.'"]){_REAL}f?(?![\w.'"])""", re.IGNORECASE)
_FRACTION = re.compile(r"\b_fraction_(\d+)_(\d+)\b")
_KEYWORDS = ("and", "or", "not", "if", "else", "in", "is")
_TRUTHS = {"true": 1, "false": 0}


def _literal(word: str) -> int | Fraction | None:
    """Parse a number as C writes it, such as 0.5f, 1e-3, 4u or 0x10."""
    if whole := re.fullmatch(r"([+-]?(?:0x[\da-f]+|0b[01]+|\d+))[ul]{0,3}", word.lower()):
        with suppress(ValueError):
            return int(whole[1], 8 if re.fullmatch(r"[+-]?0\d+", whole[1]) else 0)
    if real := re.fullmatch(rf"([+-]?{_REAL})(?:[fl]|b?f\d+)?", word.lower()):
        return Fraction(real[1])
    return None


def number_for(value: object) -> Any:
    """Convert a value to a number. A word gets a large hash, so that it equals only itself."""
    number = int(value) if isinstance(value, int) else _literal(str(value))
    return 2**60 + zlib.crc32(str(value).encode()) if number is None else number


def _spelled(number: int | Fraction) -> str:
    """Write a number for the evaluator. That has only integers, so a fraction becomes a name."""
    if number.denominator == 1:
        return f"({number})" if number < 0 else str(number)
    name = f"_fraction_{abs(number.numerator)}_{number.denominator}"
    return f"(-{name})" if number < 0 else name


def _fractions_in(text: str) -> dict[str, Any]:
    return {found[0]: Fraction(int(found[1]), int(found[2])) for found in _FRACTION.finditer(text)}


@dataclass(frozen=True)
class Expression:
    entry: Entry
    text: str  # with names as they are declared, and words replaced by their numbers
    names: frozenset[str]
    has_words: bool = False

    def __str__(self) -> str:
        return " ".join(self.entry.text().split())

    def value(self, values: Mapping[str, object]) -> int:
        numbers = {name: number_for(values[name]) for name in self.names}
        return evaluate(self.text, numbers | self._fractions)

    @functools.cached_property
    def _fractions(self) -> dict[str, Any]:
        return _fractions_in(self.text)

    def in_cpp(self, constants: Mapping[str, object]) -> str:
        """Translate to 64-bit C++. Names that are not in `constants` become C++ variables."""
        known = {name: number_for(constants[name]) for name in self.names if name in constants}
        text = ast.unparse(self._folded(ast.parse(self.text, mode="eval").body, known))
        return re.sub(r"(?<![\w:])\d+\b", r"int64_t(\g<0>)", as_cpp(text))

    def _folded(self, node: ast.expr, known: Mapping[str, Any]) -> ast.expr:
        """Fold the constant subexpressions, so that no fraction reaches C++."""
        text = ast.unparse(node)
        if names_in(text) <= known.keys() | self._fractions.keys():
            if (value := evaluate(text, {**known, **self._fractions})).denominator != 1:
                raise self.entry.error(
                    f"a part of it comes to {float(value):g}, and only whole numbers can be "
                    "combined with a size or passed on; multiply the fraction out first"
                )
            return ast.parse(str(value), mode="eval").body
        for key, part in ast.iter_fields(node):
            if isinstance(part, list) and key != "ops":
                setattr(node, key, [self._folded(each, known) for each in part])
            elif isinstance(part, ast.expr) and key != "func":
                setattr(node, key, self._folded(part, known))
        return node


class Vocabulary:
    """The names and words that an expression may use, in any letter case. An exact match wins."""

    def __init__(
        self, names: Mapping[str, str] | Iterable[str], words: Collection[str] = ()
    ) -> None:
        """`names` may map each name that the user writes to its key in a point."""
        self._names = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
        self._words = words

    def read(self, entry: Entry) -> Expression:
        words: list[str] = []

        def replace(match: re.Match[str]) -> str:
            bare = match[0].strip("'\"")
            if match[0] in _KEYWORDS or _FRACTION.fullmatch(match[0]):
                return bare
            names = self._names if bare == match[0] else {}
            for fold in (str, str.lower):
                if found := [name for name in names if fold(name) == fold(bare)]:
                    return names[found[0]]
                if found := [word for word in self._words if fold(word) == fold(bare)]:
                    words.append(found[0])
                    return _spelled(number_for(found[0]))
            if bare.lower() in _TRUTHS:
                return str(_TRUTHS[bare.lower()])
            raise entry.error(unknown("name", bare, [*self._names, *self._words]))

        written = " ".join(entry.text().split())
        if any(isinstance(_literal(word), Fraction) for word in self._words):
            written = _REAL_LITERAL.sub(lambda real: _spelled(number_for(real[0])), written)
        try:
            # Check the syntax before rewriting, so that an error quotes the user's own text.
            names_in(re.sub(r"""'[^']*'|"[^"]*\"""", "word", written))
            text = _NAME.sub(replace, written)
            names = frozenset(names_in(text) - _fractions_in(text).keys())
            return Expression(entry, text, names, bool(words))
        except ValueError as error:
            # YAML ends an item of a [list] at any comma.
            is_cut = written.count("(") > written.count(")")
            raise entry.error(f"{error}{'; in a [list], put it in quotes' * is_cut}") from None
        except (RecursionError, MemoryError):
            raise entry.error("the expression is too long") from None
