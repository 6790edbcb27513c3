"""Reads YAML and JSON into values that carry their file and key, for error messages."""

import importlib.util
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import charset_normalizer
import yaml

from gemmery.errors import InputError, unknown

# `gemmery.tune` saves a dict as JSON with this suffix. Its paths start from the current folder.
DICT_SUFFIX = ".dict"
MOST_BYTES = 16 << 20
MOST_ALIASED_VALUES = 500_000  # an alias is a few bytes, but its expansion is slow and large
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # as Notepad and Excel save text


@dataclass(frozen=True)
class Entry:
    """A string, list or mapping from a file. Scalars stay strings, so `no` is not False."""

    value: Any
    source: str
    path: str = ""

    def error(self, message: str) -> InputError:
        return InputError(": ".join(part for part in (self.source, self.path, message) if part))

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("expected a single value, not a list or a mapping")
        return self.value.strip()

    def items(self) -> list["Entry"]:
        """Return a list's items. Any other value counts as a list of one."""
        if not isinstance(self.value, list):
            return [self]
        return [Entry(v, self.source, f"{self.path}[{i}]") for i, v in enumerate(self.value)]

    def fields(
        self, allowed: Iterable[str] | None = None, keep_case: bool = False
    ) -> dict[str, "Entry"]:
        """Return a mapping's entries, with keys in lower case unless `keep_case` is set."""
        if not isinstance(self.value, dict):
            raise self.error("expected a mapping of keys to values")
        names = None if allowed is None else list(allowed)
        fields = {}
        for written, value in self.value.items():
            key = written.strip() if keep_case else written.strip().lower()
            if names is not None and key not in names:
                raise self.error(unknown("key", written, names))
            if key in fields:
                raise self.error(f"the key {written!r} appears twice")
            fields[key] = Entry(value, self.source, f"{self.path}.{written}".lstrip("."))
        return fields

    def whole_number(self) -> int:
        """Parse an integer, also in a spreadsheet's forms: 4096.0, 4096,0 or 4 096."""
        text = self.text()
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+([.,]\d*)?", text):
            raise self.error(
                f"{text!r} may have a thousands separator or a decimal mark; write plain digits"
            )
        if re.fullmatch(r"\d{1,3}([\s_']\d{3})+([.,]0*)?", text):
            text = re.sub(r"[\s_']", "", text)
        if re.fullmatch(r"[+-]?\d{1,18}([.,]\d{0,18})?([eE]\+?\d{1,2})?", text):
            number = Decimal(text.replace(",", "."))
            if int(number.as_tuple().exponent) > 0:
                raise self.error(f"{text!r} may have been rounded; write all its digits")
            if number == int(number):
                return int(number)
        raise self.error(f"expected a whole number, not {text!r:.60}")

    def positive_number(self, most: int | None = None) -> int:
        number = self.whole_number()
        if number < 1 or (most is not None and number > most):
            allowed = "1 or more" if most is None else f"from 1 to {most}"
            raise self.error(f"{number} is not allowed; it must be {allowed}")
        return number


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise InputError(f"{path}: it is larger than the limit of {MOST_BYTES >> 20} MB")
    # With a sample of one byte the library guesses no language, which a table of numbers would
    # mislead. It takes the first of the encodings that decodes the whole file.
    text = charset_normalizer.from_bytes(
        content, steps=1, chunk_size=1, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if text is None:
        raise InputError(f"{path}: it is not text in UTF-8, UTF-16 or Windows-1252")
    return str(text)


def read_document(path: Path) -> Entry:
    if not (text := read_text(path)).strip():
        raise InputError(f"{path}: it is empty")
    try:
        is_json = path.suffix.lower() in (".json", DICT_SUFFIX)
        value = _from_json(text) if is_json else _from_yaml(text)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "; the file has no-break spaces, so replace them" if "\xa0" in text else ""
        raise InputError(f"{path}: {line}{error.problem}{hint}") from None
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise InputError(f"{path}: it is not valid JSON near {near!r}: {error}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: it nests too deeply, or an alias contains itself") from None
    return Entry(value, "the dict" if path.suffix == DICT_SUFFIX else str(path))


def _from_json(text: str) -> Any:
    def as_text(value: Any) -> Any:
        if isinstance(value, list):
            return [as_text(item) for item in value]
        return "" if value is None else json.dumps(value) if isinstance(value, bool) else value

    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"the key {key!r} appears twice")
            result[key] = as_text(value)
        return result

    parsed = json.loads(
        text, object_pairs_hook=mapping, parse_int=str, parse_float=str, parse_constant=str
    )
    return as_text(parsed)


def _from_yaml(text: str) -> Any:
    root = yaml.compose(text, Loader=yaml.SafeLoader)
    if root is None:
        raise ValueError("it is empty")
    if _expanded_size(root, lambda text: len(text) + 1, {}) > MOST_BYTES:
        raise ValueError(f"its aliases expand past the limit of {MOST_BYTES >> 20} MB")
    # Without aliases, a file has no more values than characters.
    if _expanded_size(root, lambda text: 1, {}) > len(text) + MOST_ALIASED_VALUES:
        raise ValueError(f"its aliases expand past the limit of {MOST_ALIASED_VALUES:,} values")
    return _construct(root)


def _expanded_size(node: yaml.Node, size_of: Callable[[str], int], known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return size_of(node.value)
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = [child for pair in node.value for child in pair] if is_mapping else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, size_of, known) for child in children)
    return known[id(node)]


def _construct(node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return "" if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_construct(item) for item in node.value]
    own: dict[str, Any] = {}
    for key, value in node.value:
        line = f"line {key.start_mark.line + 1}"
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"{line}: a key must be a single word")
        if key.value in own:
            raise ValueError(f"{line}: the key {key.value!r} appears twice")
        own[key.value] = _construct(value)
    merged = own.pop("<<", [])
    for inherited in merged if isinstance(merged, list) else [merged]:
        if not isinstance(inherited, dict):
            raise ValueError(f"line {node.start_mark.line + 1}: << takes mappings")
        own = inherited | own
    return own


def in_package(path: str) -> str:
    """Resolve `package:NAME/path` to a path within an installed package, without importing it."""
    if not path.startswith("package:"):
        return path
    name, _, rest = path.removeprefix("package:").partition("/")
    spec = importlib.util.find_spec(name) if name.isidentifier() else None
    if not spec or not spec.submodule_search_locations:
        raise InputError(f"no Python package {name!r} is installed")
    return str(Path(next(iter(spec.submodule_search_locations)), rest))
