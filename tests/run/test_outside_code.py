"""Headers and libraries from anywhere: no edit of them is missed, and any two kernels link."""

import shlex
import shutil

import pytest

from gemmery.errors import BuildError, InputError
from gemmery.pipeline import package
from gemmery.toolchains.diagnostics import errors_in
from gemmery.toolchains.flag_steps import split_by_step
from gemmery.toolchains.nvcc import read_resources
from support import output_of
from workbench import Workbench, value_of

AWKWARD = "third $party (1) #a"


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMERY_LOCKS", str(tmp_path / "locks"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def bench(tmp_path):
    return Workbench(tmp_path)


@pytest.fixture(params=["in place", "sent"])
def anywhere(request, tmp_path):
    """As on this machine, and as on a Dask worker, which gets its files with each request."""
    return Workbench(tmp_path, shares_files=request.param == "in place")


@pytest.mark.parametrize(
    ("include", "flags", "header"),
    [
        ("#include <x.h>", f"'-I{AWKWARD}'", f"{AWKWARD}/x.h"),
        ("#define X <deep/x.h>\n#include X", "-isystem lib", "lib/deep/x.h"),
        ('#include "../x.h"', "-iquote lib/inner", "lib/x.h"),
        ("", "-include lib/x.h", "lib/x.h"),
        ('#include "{folder}/a $b/x.h"', "", "a $b/x.h"),
        ('#define X "other/x.txt"\n#include X', "", "kernels/other/x.txt"),
        ('#include "../../lib/x.h"', "", "lib/x.h"),
    ],
    ids=["angle", "macro", "parent", "forced", "absolute", "macro in kernels", "out of kernels"],
)
def test_an_edit_of_an_outside_header(anywhere, include, flags, header):
    anywhere.source(include.format(folder=anywhere.folder))
    anywhere.write("lib/inner/unread.h", "")
    for value, did in ((1, "compiled"), (1, ""), (2, "compiled"), (1, "cached")):
        anywhere.write(header, f"#define VALUE {value}")
        assert (anywhere.build(flags=flags), anywhere.value()) == (did, value)


def test_a_new_header_that_hides_an_old_one(anywhere):
    anywhere.source('#include "sub/a.h"')
    anywhere.write("second/sub/a.h", '#define X "x.h"\n#include X')
    anywhere.write("first/unread.h", "")
    anywhere.sweep(include_dirs=["first", "second"])
    for value, folder in enumerate(("second", "first", "kernels", "second/sub")):
        path = anywhere.write(f"{folder}/x.h", f"#define VALUE {value}")
        assert (anywhere.build(), anywhere.value()) == ("compiled", value)
    path.unlink()
    assert (anywhere.build(), anywhere.value()) == ("cached", 2)
    anywhere.write("first/unread.h", "// edited")
    anywhere.write("first/new.h", "")
    assert anywhere.build() == ""


def test_a_header_that_was_asked_after_and_one_from_the_environment(bench, monkeypatch):
    bench.source("#if __has_include(<x.h>)\n#include <x.h>\n#else\n#define VALUE 0\n#endif")
    bench.write("env/x.h", "#define VALUE 1")
    assert (bench.build(), bench.value()) == ("compiled", 0)
    monkeypatch.setenv("CPATH", str(bench.folder / "env"))
    assert (bench.build(), bench.value()) == ("compiled", 1)
    monkeypatch.delenv("CPATH")
    bench.write("kernels/x.h", "#define VALUE 2")
    assert (bench.build(), bench.value()) == ("compiled", 2)


@pytest.mark.parametrize("header", ["lib/x.h", "kernels/x.h"])
def test_a_header_that_is_saved_during_the_compile(bench, monkeypatch, header):
    bench.source("#include <x.h>")
    path = bench.write(header, "#define VALUE 1")
    once = f"[ -f {path}.done ] || {{ touch {path}.done; echo '#define VALUE 2' > {path}; }}"
    wrapper = bench.write("g++", f'#!/bin/sh\ng++ "$@" || exit\n[ "$1" = -v ] || {once}')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    assert (bench.build(flags="-Ilib"), bench.value()) == ("compiled", 2)


def test_a_header_that_is_removed_during_the_compile(bench, monkeypatch):
    bench.source("#include <x.h>")
    first = bench.write("first/x.h", "#define VALUE 1")
    bench.write("second/x.h", "#define VALUE 2")
    wrapper = bench.write("g++", f'#!/bin/sh\ng++ "$@" || exit\n[ "$1" = -v ] || rm -f {first}')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CXX", str(wrapper))
    assert (bench.build(flags="-Ifirst -Isecond"), bench.value()) == ("compiled", 2)


def test_checkouts_share_a_cache_only_where_their_outside_files_agree(tmp_path):
    outcomes = []
    for name, value in (("a", 1), ("b", 1), ("c", 2)):
        bench = Workbench(tmp_path / name)
        bench.source("#include <x.h>")
        bench.write("lib/x.h", f"#define VALUE {value}")
        bench.sweep(include_dirs="lib")
        outcomes.append((bench.build(cache="shared"), bench.value()))
    assert outcomes == [("compiled", 1), ("cached", 1), ("compiled", 2)]


@pytest.mark.parametrize(
    ("compiler", "arch", "device"),
    [
        ("nvcc", "sm_90a", "__CUDA_ARCH__"),
        pytest.param(
            "clang++-22", "gfx942", "__HIP_DEVICE_COMPILE__", marks=pytest.mark.exhaustive
        ),
    ],
)
def test_each_pass_of_a_gpu_compiler_counts_and_any_two_kernels_link(
    tmp_path, compiler, arch, device
):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    bench = Workbench(tmp_path, arch)
    bench.source(
        f"#ifdef {device}\n#include <device.h>\n#else\n#include <host.h>\n#endif\n"
        "__device__ int variable = POINT;\n__constant__ int constant = POINT;\n"
        "__global__ void plain(int* x) { *x = variable + constant; }\n"
        "template <int> __global__ void generic(int* x) { *x = POINT; }\n"
        "template __global__ void generic<0>(int*);\n#define VALUE POINT"
    )
    headers = [bench.write(f"{AWKWARD}/{name}.h", f"// {name}") for name in ("device", "host")]
    bench.sweep([1, 2], include_dirs=AWKWARD)
    assert bench.build() == "compiled"
    for path in bench.paths:
        defined = output_of("nm", "--defined-only", "--extern-only", path.with_suffix(".o"))
        shared = ("gemmery_", "dispatcher_", "last_error", f"{path.stem}6kernel")
        assert all(any(name in line for name in shared) for line in defined.splitlines())
    assert bench.release().exists()
    for header in headers:
        header.write_text("// edited")
    bench.prepare()
    changes = bench.steps.libraries.changes(bench.units[0], bench.paths[0].with_suffix(".deps"))
    assert changes == list(map(str, headers))


CLASHING = """
int plain_variable = POINT;
int plain() { return plain_variable; }
extern "C" int in_c() { return POINT; }
inline int inline_variable = POINT;
inline thread_local int per_thread = POINT;
template <class> __attribute__((noinline)) int generic() {
  static volatile int x = POINT;
  return x;
}
struct Virtual { virtual int get() { return POINT; } };
Virtual instance, *volatile pointer = &instance;
#define VALUE (plain() + in_c() + inline_variable + per_thread + generic<int>() + pointer->get())
"""


@pytest.mark.parametrize("debug", ["0", "1"])
def test_kernels_that_define_the_same_symbols_keep_their_own(bench, debug):
    bench.source(CLASHING)
    bench.sweep([1, 10])
    assert bench.build(debug=debug) == "compiled"
    assert bench.released_values() == [6, 60]


@pytest.mark.parametrize("flags", [f"'-L{AWKWARD}' -lext", f"'{AWKWARD}/libext.a'"])
def test_a_static_library(anywhere, flags):
    anywhere.source("int ext();\n#define VALUE ext()")
    for value in (1, 2):
        anywhere.library(f"{AWKWARD}/libext.a", f"int ext() {{ return {value}; }}")
        assert (anywhere.build(flags=flags), anywhere.value()) == ("compiled", value)
    assert anywhere.build(flags=flags) == ""


def test_a_shared_library_is_part_of_what_was_measured(bench):
    bench.source("int shared_ext();\n#define VALUE shared_ext()")
    bench.library(f"{AWKWARD}/libone.so", "int shared_ext() { return 1; }")
    flags = f"-lone '-L{AWKWARD}' -lm"
    assert (bench.build(flags=flags), bench.released_values()) == ("compiled", [1])
    measured = bench.paths[0].read_bytes()
    bench.library(f"{AWKWARD}/libone.so", "int shared_ext() { return 2; }")
    assert bench.build(flags=flags) == "compiled"
    assert bench.paths[0].read_bytes() != measured


def two_sweeps(bench, *libraries):
    """Each has one kernel, and a library of its own that defines the same function."""
    bench.source("int clash();\n#define VALUE clash()")
    for point, name in enumerate(libraries, start=1):
        counter = f"inline int count = {point};"
        bench.library(name, f"{counter} int clash() {{ return count; }}")
        bench.sweep(point, libraries=name)
        (bench.folder / "s.json").rename(f"{point}.json")
    return "1.json,2.json"


def test_two_static_libraries_with_the_same_symbols(bench):
    assert bench.build(sweep=two_sweeps(bench, "a/libx.a", "b/libx.a")) == "compiled"
    assert bench.released_values() == [1, 2]


def test_shared_libraries_that_cannot_go_together_are_refused(bench):
    assert bench.build(sweep=two_sweeps(bench, "libp.so", "libq.so")) == "compiled"
    with pytest.raises(BuildError, match=r"measured with the _Z5clashv of .*libq.so.*libp.so"):
        bench.release()
    bench.prepare(sweep=two_sweeps(bench, "a/libx.so", "b/libx.so"))
    with pytest.raises(InputError, match="have one name"):
        bench.steps.libraries.check_shared_libraries()


def test_each_flag_goes_to_its_step():
    flags = "-DX -Wl,-z,now -Xlinker=--gc-sections -Xcompiler -fopenmp,-Wall -lcublas -lineinfo"
    placed = split_by_step(shlex.split(flags))
    assert shlex.join(placed.compile) == "-DX -Xcompiler -fopenmp,-Wall -lineinfo"
    assert shlex.join(placed.link) == (
        "-Xlinker -z -Xlinker now -Xlinker --gc-sections -fopenmp -lcublas"
    )


def test_an_export_holds_its_outside_headers(bench):
    bench.source("#include <x.h>\n#define ITEM 1 +\n#include <list.h>\n#define VALUE (sum + X)")
    bench.write(
        "lib/x.h", "#ifndef X_H\n#define X_H\n#if 0\n#include <y.h>\n#endif\n#include <y.h>\n#endif"
    )
    bench.write("lib/y.h", "#pragma once\nconstexpr int X = FORCED;")
    bench.write("lib/list.h", "constexpr int sum = ITEM ITEM 0;")
    bench.write("lib/forced.h", "#define FORCED 40")
    bench.prepare(flags="-Ilib -include lib/forced.h")
    text = package.export_text(bench.steps, bench.units[0])
    shutil.rmtree("lib")
    source = bench.write(f"{bench.units[0].kernel}.cpp", text)
    output_of(*shlex.split(text.partition("\n")[0][3:]))
    assert value_of(source.with_suffix(".so")) == 42


def test_errors_come_before_warnings_and_the_log_is_kept(bench, capsys):
    bench.source("#warning no error: yet\n" * 40 + "#include <x.h>")
    header = bench.write("lib/x.h", "#define VALUE 1\nint broken = missing_name;")
    assert bench.build(flags="-Ilib").startswith(f"{header}:2:14: error: ")
    log, shown = bench.paths[0].with_suffix(".log"), capsys.readouterr().err
    assert "int broken = missing_name;" in shown
    assert str(log) in shown
    assert "no error: yet" not in shown
    assert log.read_text().count("warning: #warning") == 40
    header.write_text("#define VALUE 1")
    assert bench.build(flags="-Ilib") == "compiled"
    assert not log.exists()


@pytest.mark.parametrize(
    "error",
    [
        'x.cuh(3): error: identifier "y" is undefined',
        "ptxas error   : Entry function uses too much shared data",
        "nvcc fatal   : Unknown option '-x'",
        "x.cpp:(.text+0x5): undefined reference to `ext()'",
        "/usr/bin/ld: cannot find -lext: No such file or directory",
    ],
)
def test_the_errors_of_other_tools(error):
    assert errors_in(f"x.cuh(1): warning #177-D: unused\n    int error: 1;\n{error}\n") == [error]


def test_serialised_wgmma_is_noticed():
    line = (
        "ptxas info    : (C7515) Potential Performance Loss: wgmma.mma_async instructions are "
        "serialized due to non wgmma instructions defining accumulator registers"
    )
    assert "C7515" in read_resources(line).compiler_note
    assert read_resources("ptxas info    : Used 168 registers").compiler_note is None
