"""Whatever the compiler, the assembler or the linker reads, or is steered by, makes it again."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from gemmery.archs import arch_named
from gemmery.pipeline.backends import LocalBackend
from gemmery.pipeline.compilation import Compilation, Unit
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress

CALLS = 'extern "C" int factor();\n#define FACTOR factor()'
INCLUDES = "#include <factor.h>"
DATA = """#define TEXT(x) #x
asm(".section .rodata\\n.hidden data\\ndata: " TEXT(%s) " " TEXT("%s") "\\n.text");
extern "C" const char data[];
#define FACTOR (data[0] - '0')"""
OBJECT = "echo 'int factor(void) { return $N; }' | gcc -c -fPIC -xc - -o "
SHARED = "echo 'int factor(void) { return $N; }' | gcc -shared -fPIC -xc - -o "
HEADER = "echo '#define FACTOR $N' > "


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Builds a library whose one function returns FACTOR, or takes it from the cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GEMMERY_LOCKS", str(tmp_path / "locks"))
    for name in ("a", "b", "kernels"):
        (tmp_path / name).mkdir()

    def compiled(text, flags, arch="cpu", debug="0"):
        settings, progress = (
            read_settings({"flags": flags.replace("$P", str(tmp_path)), "debug": debug}),
            Progress(),
        )
        backend = LocalBackend(settings, SimpleNamespace(arch=arch_named(arch)), progress)
        compilation = Compilation(
            settings, [tmp_path / "kernels"], tmp_path / "c", backend, progress
        )
        entry = 'extern "C" [[gnu::visibility("default")]] int gemmery_abi_version() '
        unit = Unit(tmp_path / "k.hpp", f"{text}\n{entry} {{ return FACTOR; }}\n", "k")
        if cached := compilation.cached(unit):
            return cached.library
        outcome = compilation.compile(unit)
        assert outcome.entry, outcome.log
        assert Compilation(settings, compilation._roots, tmp_path / "c", backend, progress).cached(
            unit
        )
        return outcome.entry.library

    return compiled


def shell(command, factor, folder):
    command = command.replace("$N", str(factor)).replace("$P", str(folder))
    subprocess.run(command, shell=True, check=True, cwd=folder)


def factor_of(library, path):
    path.write_bytes(library)
    program = "import ctypes, sys; sys.exit(ctypes.CDLL(sys.argv[1]).gemmery_abi_version())"
    return subprocess.run([sys.executable, "-Sc", program, path], check=False).returncode


# The source, the flags, the environment, what sets the factor, and what then sets it again.
CASES = {
    "thin archive": (
        CALLS,
        "a/libf.a",
        {},
        f"{OBJECT}b/f.o; ar rcT a/libf.a b/f.o",
        f"{OBJECT}b/f.o",
    ),
    "thin archive on the library path": (
        CALLS,
        "-lf",
        {"LIBRARY_PATH": "$P/a"},
        f"{OBJECT}b/f.o; ar rcT a/libf.a b/f.o",
        f"{OBJECT}b/f.o",
    ),
    "library that hides another": (
        CALLS,
        "-lf",
        {"LIBRARY_PATH": "$P/a:$P/b"},
        f"{OBJECT}f.o; ar rc b/libf.a f.o",
        f"{OBJECT}f.o; ar rc a/libf.a f.o",
    ),
    "script in place of an archive": (
        CALLS,
        "a/libf.a",
        {},
        f"echo 'INPUT($P/b/f.o)' > a/libf.a; {OBJECT}b/f.o",
        f"{OBJECT}b/f.o",
    ),
    "script in place of a shared library": (
        CALLS,
        "a/libf.so",
        {},
        f"echo 'INPUT($P/b/g.so)' > a/libf.so; {SHARED}b/g.so",
        f"{SHARED}b/g.so",
    ),
    "library that a library needs": (
        'extern "C" int outer();\n#define FACTOR outer()',
        "a/libf.so",
        {},
        f"{SHARED}b/libg.so; echo 'int factor(); int outer() {{ return factor(); }}' | "
        "gcc -shared -fPIC -xc - -Lb -lg -Wl,-rpath,$P/b -o a/libf.so",
        f"{SHARED}b/libg.so",
    ),
    "library that the loader prefers": (
        CALLS,
        "b/libf.so",
        {"LD_LIBRARY_PATH": "$P/a"},
        f"{SHARED}b/libf.so",
        f"{SHARED}a/libf.so",
    ),
    "linker's response file": (
        CALLS,
        "-Wl,@$P/outer",
        {},
        f"echo @$P/inner > outer; echo $P/a/f.o > inner; {OBJECT}a/f.o",
        f"echo $P/b/f.o > inner; {OBJECT}b/f.o",
    ),
    "nested response file": (
        "",
        "@outer",
        {},
        "echo @inner > outer; echo -DFACTOR=$N > inner",
        None,
    ),
    "preprocessor's response file": ("", "-Wp,@$P/options", {}, "echo -DFACTOR=$N > options", None),
    "header that hides another": (
        INCLUDES,
        "",
        {"CPATH": "$P/a:$P/b"},
        f"{HEADER}b/factor.h",
        f"{HEADER}a/factor.h",
    ),
    "header that hides another, by a forwarded flag": (
        INCLUDES,
        "-Wp,-I$P/a,-I$P/b",
        {},
        f"{HEADER}b/factor.h",
        f"{HEADER}a/factor.h",
    ),
    "incbin": (DATA % (".incbin", "f.bin"), "-Ia", {}, "echo $N > a/f.bin", None),
    "incbin in kernels": (DATA % (".incbin", "f.bin"), "", {}, "echo $N > kernels/f.bin", None),
    "include": (
        DATA % (".include", "f.s"),
        "-Ia",
        {},
        """echo '.incbin "$P/b/f.bin"' > a/f.s; echo $N > b/f.bin""",
        "echo $N > b/f.bin",
    ),
    "compiler's wrapper": (
        "",
        "",
        {"CXX": "$P/cxx"},
        """printf '#!/bin/sh\\nexec g++ -DFACTOR=$N "$@"' > cxx; chmod +x cxx""",
        None,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_change_gives_another_library(compiled, tmp_path, monkeypatch, case):
    text, flags, environment, first, second = CASES[case]
    for name, value in environment.items():
        monkeypatch.setenv(name, value.replace("$P", str(tmp_path)))
    shell(first, 2, tmp_path)
    before = compiled(text, flags)
    assert factor_of(before, tmp_path / "k.so") == 2
    shell(second or first, 3, tmp_path)
    after = compiled(text, flags)
    assert (after != before, factor_of(after, tmp_path / "k.so")) == (True, 3)


@pytest.mark.parametrize(
    ("variable", "text", "flags", "making"),
    [
        ("CPLUS_INCLUDE_PATH", INCLUDES, "", HEADER + "%s/factor.h"),
        ("LIBRARY_PATH", CALLS, "-lf", OBJECT + "f.o; ar rc %s/libf.a f.o"),
        ("LD_LIBRARY_PATH", CALLS, "a/libf.so", SHARED + "%s/libf.so"),
    ],
)
def test_a_search_path_that_moves(compiled, tmp_path, monkeypatch, variable, text, flags, making):
    libraries = set()
    for factor, folder in enumerate("ab"):
        shell(making % folder, factor, tmp_path)
        monkeypatch.setenv(variable, str(tmp_path / folder))
        libraries.add(compiled(text, flags))
    assert len(libraries) == 2


def test_a_thin_archives_members_travel_where_folders_are_copied(compiled, tmp_path):
    text, flags, _, first, second = CASES["thin archive"]
    for command, factor in ((first, 2), (second, 3)):
        shell(command, factor, tmp_path)
        assert factor_of(compiled(text, flags, debug="1"), tmp_path / "k.so") == factor


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_what_nvccs_variables_and_its_assembler_read(compiled, tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", f"--options-file {tmp_path}/options")
    text = DATA % (".incbin", tmp_path / "f.bin") + " * SCALE"
    steps = "echo -DSCALE=1 > options; echo 2 > f.bin", "echo 3 > f.bin", "echo -DSCALE=2 > options"
    for command, factor in zip(steps, (2, 3, 6), strict=True):
        shell(command, 0, tmp_path)
        assert factor_of(compiled(text, "", "sm_80"), tmp_path / "k.so") == factor


@pytest.mark.slow
@pytest.mark.needs("clang++-22", "hip")
def test_what_clangs_own_assembler_reads(compiled, tmp_path):
    text, flags, _, first, second = CASES["include"]
    for command, factor in ((first, 2), (second, 3)):
        shell(command, factor, tmp_path)
        assert factor_of(compiled(text, flags, "gfx942"), tmp_path / "k.so") == factor
