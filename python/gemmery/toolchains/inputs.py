"""Finds the inputs of a compile or a link that the compiler's dependency file leaves out."""

import functools
import os
import posixpath
import re
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

# The environment variables whose words a compiler takes as flags.
FLAG_VARIABLES = (
    "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "INCLUDES", "SYSTEM_INCLUDES", "CUDAFE_FLAGS",
    "PTXAS_FLAGS", "OPENCC_FLAGS", "NVVM_FLAGS", "HIPCC_COMPILE_FLAGS_APPEND",
    "HIPCC_LINK_FLAGS_APPEND", "CCC_OVERRIDE_OPTIONS",
)  # fmt: skip
LINKER_LIST = "linker.d"
_NAMES_NO_INPUT = re.compile(r"^-D|opt-info|-Map|-dump|-a[cdghlmns]+=|record-file|-keep")
_TAKES_OPTIONS = re.compile(r"(@|-optf\W?|--options-file\W?|--config\W?)$")
_PROGRAMS = ("as", "ld", "cc1", "cc1plus", "specs")  # what the folder of a -B may replace
_SYSTEM_LIBRARY = re.compile(
    # PyTorch's are too large to hash, and an extension's header holds their version.
    r"(/(usr/)?lib(32|64)?/.*|.*/lib(cuda|nvidia-.*)|.*/torch/lib/lib(c10|torch)\w*)\.so[.\d]*"
)
_ASSEMBLER_FILE = re.compile(r'\.(incbin|include)\s*"([^"\n]+)"')


def paths_in_flags(flags: Sequence[str]) -> list[str]:
    """List the existing absolute paths in the flags, in FLAG_VARIABLES and in response files."""
    words = [*flags, *(word for name in FLAG_VARIABLES for word in _split(os.getenv(name, "")))]
    paths: list[str] = []
    for index, word in enumerate(words):  # a response file makes the list longer
        previous = words[index - 1] if index else ""
        if _NAMES_NO_INPUT.search(word) or previous in ("-D", "-Map"):
            continue
        for found in (*re.finditer("/.*", word), *re.finditer("/[^, ]*", word)):
            path, before = found[0], word[: found.start()] or previous
            if path not in paths and os.path.exists(path):  # noqa: PTH110 (a name may be too long)
                paths.append(path)
                paths += [f"{path}/{name}" for name in _PROGRAMS if before.endswith("-B")]
                if _TAKES_OPTIONS.search(before) and Path(path).is_file():
                    words += _split(os.fsdecode(Path(path).read_bytes()))
    return paths


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()


def assembler_files(preprocessed: str, folders: Sequence[str], scratch: Path) -> list[str]:
    """List the files that .incbin or .include may mean, if the assembler writes no list."""
    joined = re.sub(r'(?<!\\)"\s*(?:# \d+ .*\s*)*"', "", preprocessed)
    texts, found = [joined.replace('\\"', '"')], []
    for text in texts:
        for directive, name in _ASSEMBLER_FILE.findall(text):
            for path in (posixpath.join(folder, name) for folder in ("", *folders)):
                if path not in found and (scratch / path).is_file():
                    found.append(path)
                    if directive == "include":
                        texts.append(os.fsdecode((scratch / path).read_bytes()))
    return found


@functools.cache
def listing_flags(*linker: str) -> tuple[str, ...]:
    """Return the flags that make a linker list its inputs, with scripts from GNU ld 2.35 on."""
    prefix = "-Wl," * (linker[-1] == "-Wl,--help")
    listed = "--dependency-file" in _output(*linker)
    return f"{prefix}--trace", *[f"{prefix}--dependency-file={LINKER_LIST}"] * listed


def linker_files(trace: str, rule: str) -> Iterator[str]:
    """Yield every possible reading of the names in a linker's output. Some are not files."""
    for line in trace.splitlines():
        # Older linkers write -lNAME (PATH), and a member as (PATH)MEMBER or PATH(MEMBER).
        yield from (line, *re.findall(r"(?:/|outside/)[^()]*", line))
    for name in re.findall(r"^(.+):$", rule, re.MULTILINE):
        yield from (name, re.sub(r"\\([ #])|\$(\$)", r"\1\2", name))


def is_system_library(path: str) -> bool:
    """Whether a library is the system's. Those differ between machines, and are not tracked."""
    return bool(_SYSTEM_LIBRARY.fullmatch(path))


def first_bytes(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(8)
    return b""


def thin_members(name: str, path: Path) -> list[str]:
    """List the members of a thin archive, as paths relative to the same folder as `name`."""
    archive = path.read_bytes() if first_bytes(path) == b"!<thin>\n" else b""
    header = re.search(rb"// {46}(\d+) *`\n", archive)  # the header of the long-name table
    table = os.fsdecode(archive[header.end() : header.end() + int(header[1])]) if header else ""
    return [posixpath.join(posixpath.dirname(name), each) for each in table.split("/\n")[:-1]]


def libraries_of(library: Path) -> list[str]:
    """List the libraries that the dynamic loader would load with this one."""
    return re.findall(r"(?m)(?:=> |^\s*)(/.*) \(0x", _output("ldd", str(library)))


def loaded_libraries(library: Path) -> list[str]:
    """List the non-system libraries that the dynamic loader would load with this one."""
    return [path for path in libraries_of(library) if not is_system_library(path)]


def _output(*command: str) -> str:
    with suppress(OSError):
        return os.fsdecode(subprocess.run(command, capture_output=True, check=False).stdout)
    return ""
