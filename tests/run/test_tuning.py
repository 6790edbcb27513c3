"""`gemmery.tune`, and the debugging of what it finds, in a folder that is no workspace."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import gemmery
from gemmery.toolchains.disassembly import without_idle_sass
from gemmery.toolchains.machine_code import called_sections
from support import ROOT, output_of

SOURCE = """#include <vector>
void twice(float* y, const float* x, int n) {
  std::vector<float> copy(x, x + n);
  volatile float seen;
  if (BUG == 1) seen = x[n];
  if (BUG == 2) seen = copy.data()[n];
  try { if (n == 3) throw 1; } catch (int) {}
  for (int i = 0; i < n; ++i) y[i] = 2 * copy[i];
}
"""
GPU_WORDS = "sweep=two.json", "arch=sm_80", "kernels"
ARGUMENTS = [
    {"name": "y", "dtype": "fp32", "shape": ["n"], "role": "out"},
    {"name": "x", "dtype": "fp32", "shape": ["n"]},
    {"name": "n", "dtype": "int32", "value": "n"},
]


def sweep(bugs=0, **kernel):
    return {
        "kernel": {
            "source": Path("twice.cpp"),
            "entry": "twice",
            "arguments": ARGUMENTS,
            "reference": "twice.py:reference",
        }
        | kernel,
        "parameters": {"BUG": bugs},
        "restrictions": ["n <= 300"],
        "problems": [{"n": np.int64(100)}],
    }


def write_sources(folder):
    (folder / "twice.cpp").write_text(SOURCE)
    (folder / "twice.py").write_text("def reference(x):\n    return 2 * x\n")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    write_sources(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("GEMMERY_LOCKS", str(folder / "locks"))
        patch.setenv("GEMMERY_DEVICES", "stand_ins:quick_device")
        patch.setenv("PYTHONPATH", f"{ROOT / 'python'}:{ROOT / 'tests'}")
        yield folder


@pytest.fixture(scope="module")
def run(built):
    return gemmery.tune(sweep(reference=lambda x: x + x), arch="cpu", quiet=True)


def failed(*arguments, **variables):
    with pytest.raises(gemmery.TuningError) as caught:
        gemmery.tune(*arguments, arch="cpu", quiet=True, **variables)
    return caught.value


def command(text, before=()):
    words = [*before, sys.executable, "-m", *shlex.split(text)]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def test_the_rows_are_typed(run):
    [row], [best] = run.results, run.best
    assert (row["status"], row["verified"], row["N"], row["registers"]) == ("ok", True, 100, None)
    assert (row["sizes"], row["reproduce"]) == ("100", "")
    assert (best["BUG"], best["parameters"], type(best["latency_ms"])) == (0, {"BUG": 0}, float)
    assert run.report.is_file()


def test_a_second_call_does_nothing(run, capsys):
    stamps = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    [file] = Path("build/sweeps").glob(f"{run.folder.name}.*")
    assert gemmery.tune(file, arch="cpu", jobs=1).results == run.results
    assert "0 compiled, 0 cached, 0 measured" in capsys.readouterr().err
    assert stamps == {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}


def test_an_output_that_stands_first_is_allocated(run):
    x, y, call = np.arange(5, dtype="f4"), np.zeros(5, "f4"), run.library.run
    for found in (call("twice", x=x), call("twice", None, x), call("twice", x)):
        assert found.tolist() == [0, 2, 4, 6, 8]
    assert call("twice", x=x, y=y) is call("twice", y, x=x) is call("twice", x, y=y) is y
    assert (y == 2 * x).all()
    for words, arrays, named in (
        ("also needs x", (), {"y": y}),
        ("given x twice", (y, x), {"x": x}),
        ("has no z", (y,), {"z": x}),
        ("given no tensor", (), {}),
    ):
        with pytest.raises(gemmery.OperandError, match=words):
            call("twice", *arrays, **named)


@pytest.mark.slow
def test_pytorch_compiles_a_call_by_name(run, torch):
    def call(x, y=None):
        return run.library.run("twice", x=x, y=y) + 1

    compiled, x = torch.compile(call, fullgraph=True, backend="aot_eager"), torch.arange(3.0)
    assert call(x).tolist() == compiled(x).tolist() == compiled(x, x * 0).tolist() == [1, 3, 5]


def test_a_mistake_is_raised_with_the_builds_message(built):
    assert "Did you mean 'budget'" in str(failed(sweep(), budgt=3))
    assert "cannot hold this" in str(failed({"spaces": object()}))
    error = failed(sweep(source="lost.cpp"))
    assert "the dict: kernel.source: there is no file" in str(error)
    assert error.run is None


@pytest.mark.slow
def test_a_script_that_is_its_own_reference_is_told_to_guard_the_call(built):
    Path("script.py").write_text("import gemmery\ngemmery.tune('any')\n")
    assert "__main__" in str(failed(sweep(reference="script.py:reference")))


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_caller_leaves_nothing_running(built, tmp_path, number):
    compiler, pids = tmp_path / "g++", tmp_path / "pids"
    compiler.write_text(
        f'#!/bin/sh\ncase "$*" in *object.o*) echo $$ $PPID >{pids}; exec sleep 600;; esac\n'
        'exec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    program = (
        "import gemmery, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        f"gemmery.tune('bf16_rcr', arch='cpu', max_kernels=1, build={str(tmp_path)!r})"
    )
    environment = os.environ | {"CXX": str(compiler)}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as caller:
        while not (pids.exists() and pids.read_text()):
            assert caller.poll() is None
            time.sleep(0.05)
        caller.send_signal(number)

    def running():
        folders = (Path("/proc", pid) for pid in pids.read_text().split())
        return [folder for folder in folders if (folder / "exe").exists()]

    for _ in range(600 * (number == signal.SIGKILL)):
        time.sleep(0.05 * bool(running()))
    assert running() == []


@pytest.mark.slow
@pytest.mark.needs("gdb")
def test_gdb_stops_on_the_line_of_a_stray_read(built):
    error = failed(sweep(1))
    [row] = error.run.results
    assert row["reproduce"] in str(error)
    output = command(row["reproduce"], before=("gdb", "-batch", "-ex", "run", "--args"))
    assert "5\t  if (BUG == 1) seen = x[n];" in output
    trial, label = re.findall(r"(?m)^(trial=\d+): (.*)", output)[-1]
    assert label in row["detail"]
    assert label in command(row["reproduce"].replace("trial=all", trial))
    with pytest.raises(gemmery.LoadError, match="no release"):
        _ = error.run.library


@pytest.mark.slow
def test_the_address_sanitizer_needs_no_set_up(built):
    error = failed(sweep(range(3)) | {"flags": "-fsanitize=address"})
    right, operand, heap = error.run.results
    assert right["status"] == "ok"
    assert re.search(r"outside an operand \(READ of size 4\).*twice.cpp:5$", operand["detail"])
    assert re.search(r"heap-buffer-overflow.*twice.cpp:6$", heap["detail"])
    assert heap["detail"] in str(error)
    assert "allocated by thread T0 here" in command(heap["reproduce"])
    with pytest.raises(gemmery.LoadError, match=r"libasan\S* in LD_PRELOAD"):
        _ = error.run.library


@pytest.mark.slow
def test_undefined_behaviour_fails_a_kernel(built):
    Path("shift.cpp").write_text(SOURCE.replace("copy.data()[n]", "1 << n"))
    error = failed(sweep(2, source="shift.cpp"), flags=["-fsanitize=undefined"])
    assert re.search(r"shift exponent 100 .*shift.cpp:6$", error.run.results[0]["detail"])


def test_run_repeats_launches_and_checks_its_trial(run):
    common = f"gemmery run arch=cpu sweep=build/sweeps/{run.folder.name}.dict"
    assert "7 more launches took" in command(f"{common} repeat=7")
    assert "it must be all, cached, large or a number" in command(f"{common} trial=0")


@pytest.mark.slow
def test_inspect_shows_only_the_kernels_own_lines(run):
    listing = command(f"gemmery inspect arch=cpu sweep=build/sweeps/{run.folder.name}.dict")
    assert set(re.findall(r"(?m)^(\S+):\d+: ", listing)) == {"twice.cpp"}
    assert "twice.cpp:8: for (int i = 0;" in listing


def write_two_gpu_functions():
    Path("two.cu").write_text(
        "__global__ void twice(float* y, const float* x, int n) { y[n - 1] = BUG + x[0]; }\n"
        "__global__ void idle(float* y) { *y = 0; }\n"
    )
    Path("two.json").write_text(
        json.dumps(sweep(source="two.cu", grid=[1], block=[1]) | {"problems": "8"})
    )


@pytest.mark.exhaustive
@pytest.mark.needs("clang++-22")
def test_inspect_leaves_out_the_amd_functions_that_are_never_launched(built):
    write_two_gpu_functions()
    listing = command("gemmery inspect arch=gfx942 sweep=two.json")
    assert re.findall(r"(?m)^\w{16} <(\w+)", listing) == ["twice"]
    assert "s_endpgm" in listing
    assert "<idle(" in command("gemmery inspect arch=gfx942 sweep=two.json all=1")


@pytest.mark.slow
@pytest.mark.needs("nvcc")
def test_inspect_leaves_out_the_gpu_functions_that_are_never_launched(built):
    write_two_gpu_functions()
    output_of(sys.executable, "-m", "SCons", "-f", ROOT / "SConstruct", *GPU_WORDS)
    [path] = Path("build/sm_80/kernels").glob("*.o")
    used, idle = (
        f"\n\t\tFunction : {name}\n  EXIT ;  /* 0x000000000000794d */\n\t\t.........."
        for name in ("_Z5twicePfPKfi", "_Z4idlePf")
    )
    kept = without_idle_sass(idle + used, called_sections(path.read_bytes(), path.stem))
    assert kept.split() == ["Function", ":", "_Z5twicePfPKfi", "EXIT", ";", ".........."]
