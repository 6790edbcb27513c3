"""Parses users' compiler flags and makes their paths absolute, for use in a scratch folder."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from gemmery.errors import InputError
from gemmery.files import user_path

SEARCH_OPTIONS = ("-I", "-isystem", "-iquote", "-idirafter")
FILE_OPTIONS = ("-include", "-imacros")
_LONG_NAMES = {
    "--include-path": "-I", "--include-directory": "-I", "--system-include": "-isystem",
    "--pre-include": "-include", "--library-path": "-L", "--library-directory": "-L",
    "--library": "-l",
}  # fmt: skip
_SHORT_NAMES = (*SEARCH_OPTIONS, *FILE_OPTIONS, "-L", "-l")
_WITH_VALUE = re.compile(rf"({'|'.join(_LONG_NAMES)})(?:=|$)(.*)|({'|'.join(_SHORT_NAMES)})=?(.*)")
# These only look like -l or -include with a value.
_LOOKALIKES = re.compile(r"-(lineinfo|link|lib|ltoir|lto|ldir|include-pch)(=.*)?")
# The word after one of these is its value, whatever it looks like.
FORWARDING = re.compile(r"-X[\w-]+|--\w+-options|-mllvm|-[DUzu]|-ccbin|--param")
_LIBRARY_FILE = re.compile(r"[^-].*\.(a|o|so(\.\d+)*)")


def is_library_file(word: str) -> bool:
    return bool(_LIBRARY_FILE.fullmatch(word))


def options_in(flags: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each option with its value. Only paths, libraries and forwarded words are values."""
    words = iter(flags)
    for word in words:
        match = None if _LOOKALIKES.fullmatch(word) else _WITH_VALUE.fullmatch(word)
        if not match and not FORWARDING.fullmatch(word):
            yield word, None
            continue
        value = (match and (match[2] or match[4])) or next(words, None)
        if value is None:
            raise InputError(f"the flag {word} needs a value")
        yield (_LONG_NAMES.get(match[1], match[3]) if match else word), value


def with_absolute_paths(flags: Iterable[str], folder: Path) -> tuple[str, ...]:
    """Expand @files, and resolve relative paths against `folder`."""
    result: list[str] = []
    for option, value in options_in(_without_response_files(flags, folder)):
        if not (option + (value or "")).isprintable():
            raise InputError("a flag holds a line break or another control character")
        if option.endswith("=native") or (value or "").endswith("=native"):
            raise InputError(f"{value or option} would differ between machines; use arch= or isa=")
        if value is None:
            result.append(str(_existing(option, folder)) if is_library_file(option) else option)
        elif option in (*SEARCH_OPTIONS, "-L") or (
            option in FILE_OPTIONS and _absolute(value, folder).is_file()
        ):
            # nvcc takes several paths, separated by commas.
            listed = [value] if _absolute(value, folder).exists() else value.split(",")
            result += [word for path in listed for word in (option, str(_absolute(path, folder)))]
        elif option == "-l":
            result += [word for name in value.split(",") for word in (option, name)]
        else:
            result += [option, value]
    return tuple(result)


def declared_flags(key: str, values: Iterable[str], folder: Path) -> tuple[str, ...]:
    """Convert the `include_dirs`, `flags` or `libraries` of a file in `folder` to flags."""
    if key == "include_dirs":
        values = [word for value in values for word in ("-I", str(_existing(value, folder)))]
    elif key == "libraries":
        values = [_library(value) for value in values]
    return with_absolute_paths(values, folder)


def split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise InputError(f"{text!r:.60}: {str(error).lower()}") from None


def _library(value: str) -> str:
    if is_library_file(value):
        return value
    if not re.fullmatch(r"\w[\w.+-]*", value):
        raise InputError(f"{value!r} is neither a name, as in cublas, nor a .a, .so or .o file")
    return f"-l{value}"


def _without_response_files(flags: Iterable[str], folder: Path, *within: Path) -> Iterator[str]:
    for word in flags:
        if not word.startswith("@"):
            yield word
        elif (file := _existing(word[1:], folder)) in within:
            raise InputError(f"the response file {file} includes itself")
        else:
            words = split_words(file.read_text(errors="replace"))
            yield from _without_response_files(words, folder, *within, file)


def _absolute(text: str, folder: Path) -> Path:
    path = folder.absolute() / user_path(text)
    # A final symlink is not resolved, since the loader looks for a library under the link's name.
    return path.resolve() if path.name == ".." else Path(os.path.realpath(path.parent), path.name)


def _existing(text: str, folder: Path) -> Path:
    path = _absolute(text, folder)
    if not path.exists():
        raise InputError(f"there is no {str(path)!r}")
    return path
