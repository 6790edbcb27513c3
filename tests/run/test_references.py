"""A verdict holds only while all that its reference imports and reads stays the same."""

import os
import sys

import pytest

from gemmery.errors import InputError
from gemmery.plugins import load_module

SWEEP = """
kernel:
  source: {name}.c
  entry: {name}
  arguments: [{{name: y, shape: [n], role: out}}, {{name: x, shape: [n]}}, n]
  reference: reference.py:reference
problems: [{{n: 64}}]
"""
SOURCE = "void {}(float* y, const float* x, int n) {{ while (n-- > 0) y[n] = {} * x[n]; }}"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write_scaling(project, name, factor, files):
    own = {"s.yaml": SWEEP.format(name=name), f"{name}.c": SOURCE.format(name, factor)}
    write(project.folder / name, own | files)
    (project.folder / name / "s.yaml").rename(project.folder / name / f"{name}.yaml")
    return f"{name}/{name}.yaml"


@pytest.mark.parametrize(
    ("source", "changed"),
    [
        ("from settings import GAIN", "settings.py"),
        ("from . import settings", "settings.py"),
        ("from between import GAIN", "settings.py"),
        ("def f():\n    import between", "settings.py"),
        ("def f():\n    from package.inner import GAIN", "package/deep.py"),
        ("import importlib\nimportlib.import_module('set' + 'tings')", "settings.py"),
        ("TEXT = open(__file__[:-12] + 'gain' + '.json').read()", "gain.json"),
        ("def f():\n    return read_by_a_compiled_library('gain.json')", "gain.json"),
        ("import os\nMODE = str(os.path.exists(__file__ + '.mode'))", "reference.py.mode"),
        ("import os\nNAMES = os.listdir(__file__[:-12] + 'package')", "package/new.txt"),
    ],
)
def test_the_hash_covers_what_a_file_imports_and_reads(tmp_path, source, changed):
    files = {"reference.py": source, "settings.py": "GAIN = 2", "gain.json": "2", "other.py": ""}
    files |= {"between.py": "from settings import GAIN", "package/__init__.py": ""}
    files |= {"package/inner.py": "from .deep import GAIN", "package/deep.py": "GAIN = 2"}
    write(tmp_path / "first", files)
    write(tmp_path / "moved", files | {"other.py": "unused = 1"})
    before = load_module(tmp_path / "first/reference.py")[1]
    assert load_module(tmp_path / "moved/reference.py")[1] == before

    write(tmp_path / "first", {changed: files.get(changed, "").replace("2", "3")})
    assert load_module(tmp_path / "first/reference.py")[1] != before


def test_the_hash_covers_only_the_variables_that_are_read(tmp_path, monkeypatch):
    write(tmp_path, {"reference.py": "import os\nMODE = os.getenv('MODE')"})
    before = load_module(tmp_path / "reference.py")[1]
    monkeypatch.setenv("UNRELATED", "1")
    assert load_module(tmp_path / "reference.py")[1] == before
    monkeypatch.setenv("MODE", "fast")
    assert load_module(tmp_path / "reference.py")[1] != before


def test_the_hash_covers_an_installed_package(tmp_path, monkeypatch):
    record = "site-packages/gains-1.dist-info/RECORD"
    write(tmp_path, {"reference.py": "def f():\n    import gains"})
    write(tmp_path, {"site-packages/gains/__init__.py": "", record: "gains/a.py,sha256=1,1"})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    before = load_module(tmp_path / "reference.py")[1]
    write(tmp_path, {record: "gains/a.py,sha256=2,1"})
    assert load_module(tmp_path / "reference.py")[1] != before


def test_an_edit_that_keeps_a_modules_size_and_time_is_imported(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for gain in (2, 3):
        write(tmp_path, {"reference.py": "from gains import GAIN", "gains.py": f"GAIN = {gain}"})
        os.utime(tmp_path / "gains.py", (0, 0))
        assert gain == load_module(tmp_path / "reference.py")[0].GAIN


def test_a_module_beside_a_reference_hides_no_other(tmp_path):
    write(tmp_path, {"reference.py": "import colorsys", "colorsys.py": "1 / 0", "near.py": ""})
    assert load_module(tmp_path / "reference.py")[0].colorsys.rgb_to_hsv
    write(tmp_path, {"far/reference.py": "import near"})
    with pytest.raises(InputError, match="No module named 'near'"):
        load_module(tmp_path / "far/reference.py")


READS_AS_IT_RUNS = """
import os
import numpy as np

def reference(x, n):
    import helper
    name = os.path.join(os.path.dirname(__file__), "tuned" if n == 64 else "other")
    return helper.scale(x) * float(np.loadtxt(name)) * float(os.environ.get("GAIN", 1))
"""


def test_what_a_reference_reads_as_it_runs_verifies_again(project):
    files = {"reference.py": READS_AS_IT_RUNS, "tuned": "1", "other": "1"}
    sweeps = [
        write_scaling(project, name, n, files | {"helper.py": f"scale = lambda x: {n} * x"})
        for name, n in (("twice", 2), ("thrice", 3))
    ]
    command = f"sweep={','.join(sweeps)}", "bench"
    assert project.scons(*command).did["measured"] == 2
    assert project.scons(*command).did == {}

    write(project.folder, {"twice/tuned": "5"})
    assert project.scons(*command, succeeds=False).did == {"measured": 1, "failed": 1}
    write(project.folder, {"twice/tuned": "1"})
    assert project.scons(*command).did["measured"] == 1
    project.environment["GAIN"] = "2"
    assert project.scons(*command, succeeds=False).did == {"measured": 2, "failed": 2}
