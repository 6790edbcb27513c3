"""Whole builds: a release is the code that was measured, and no edit is ever missed."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import gemmery
from gemmery.files import folder_lock
from support import ROOT, faulty, finish, integers, product
from workbench import value_of


def manifest_of(project):
    return json.loads(project.path("s/release/manifest.json").read_text())


@pytest.mark.slow
def test_an_outside_edit_is_measured_before_it_ships_and_packaging_compiles_no_kernel(project):
    header = project.folder / "outside/x.h"
    header.parent.mkdir()
    header.write_text("#define SMALL (1 << 18)\n")
    project.edit("kernels/cpu/gemm.hpp", "1 << 18", "SMALL")
    project.edit("kernels/cpu/gemm.hpp", "#pragma once", "#pragma once\n#include <x.h>")
    project.write_sweep({"family": "cpu", "micro_m": 1, "micro_vectors": 1})
    project.scons("bench", "flags=-Ioutside")
    header.write_text("#define SMALL (1 << 19)\n")
    assert project.scons("package", "flags=-Ioutside").did == {
        "compiled": 1,
        "measured": 1,
        "finals": 1,
    }
    [measured] = project.path("kernels").glob("*.o")
    assert manifest_of(project)["objects"] == {
        measured.stem: hashlib.sha256(measured.read_bytes()).hexdigest()
    }

    again = project.scons("package", "flags=-Ioutside", "release_version=2", "verbose=1")
    assert "-shared dispatch.o" in again.stderr
    assert " -c " not in again.stderr
    # Only the dispatch reads this header.
    project.edit("kernels/common/dispatch.hpp", "#pragma once", "#pragma once\n#error edited")
    failed = project.scons("package", "flags=-Ioutside", "release_version=2", succeeds=False)
    assert "#error edited" in failed.stderr


def test_kernels_whose_templates_differ_only_by_a_macro(project):
    shutil.copytree(ROOT / "tests/by_macro", project.folder / "kernels/by_macro")
    space = {"family": "by_macro", "length": [24, 40]}
    project.write_sweep(space, dtype="fp32", layout="r", problems=[{"n": 24}, {"n": 40}])
    project.scons("package")
    release = gemmery.load(project.path("s/release"))
    for length in (24, 40):
        x = np.arange(length, dtype=np.float32)
        assert release.run("reverse", x).tolist() == x[::-1].tolist()


@pytest.mark.exhaustive
def test_two_points_of_a_kernel_with_a_plain_global_function(project):
    plain = "int plain() { return {{ copy }}; }\n{% endblock %}\n{% block body %}"
    project.edit("kernels/faulty/kernel.hpp.j2", "{% endblock %}\n{% block body %}", plain)
    project.write_sweep(faulty("declines"), faulty("slow", copy=2), problems="8x8x8,9x8x8")
    project.scons("package")
    release, a = gemmery.load(project.path("s/release")), integers((9, 8))
    assert len(release.kernels) == 2
    assert np.array_equal(release.gemm(a, a.T), product(a, a.T))


def test_edits_while_a_build_waits_for_the_folder(project):
    project.write_sweep(faulty())
    project.edit("kernels/faulty/kernel.hpp.j2", "usleep(300)", "usleep({{ pause }})")
    values = 'template_values=lambda point: {"pause": 300}, general={}'
    project.edit("kernels/faulty/family.py", "general={}", values)
    with folder_lock(project.path(""), lambda: None, threading.Event(), across_machines=True):
        process = project.start("headers")
        assert any(line.startswith("Waiting for another build") for line in process.stderr)
        project.edit("kernels/faulty/family.py", "300", "200")
    assert finish(process).status == 0
    project.scons("headers")
    [header] = project.path("kernels").glob("*.hpp")
    assert "usleep(200)" in header.read_text()


@pytest.mark.needs("setpriv")
@pytest.mark.parametrize(
    "build", ["build", pytest.param("build/new", marks=pytest.mark.exhaustive)]
)
def test_a_read_only_build_folder(project, build):
    project.write_sweep(faulty())
    project.scons("headers")
    # Without this capability, root is held to a file's mode like anyone else.
    before = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    subprocess.run(["chmod", "-R", "a-w", project.folder / "build"], check=True)
    command = [*before, sys.executable, "-m", "SCons", "sweep=s", "arch=cpu", f"build={build}"]
    options = {"capture_output": True, "text": True, "env": project.variables()}
    run = subprocess.run(command, cwd=project.folder, check=False, **options)
    subprocess.run(["chmod", "-R", "u+w", project.folder / "build"], check=True)
    [line] = (run.stdout + run.stderr).splitlines()
    assert run.returncode
    assert "Permission denied" in line
    assert str(project.folder / "build") in line


class Editor:
    """Each knob is one way to change what the `reporting` kernels are built from."""

    def __init__(self, project):
        self.project = project
        self.family = shutil.copytree(
            ROOT / "tests/reporting", project.folder / "kernels/reporting"
        )
        self.originals = {path: path.read_text() for path in self.family.glob("*.*")}
        self.knobs = dict.fromkeys(
            ("own", "outside", "shadow", "template", "family", "sweep", "flag", "archive"), 0
        )

    def write(self, name, text):
        """Keeps the file's time, as `cp -p` and `rsync` do."""
        path = self.project.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        os.utime(path, (1e9, 1e9))

    def apply(self):
        """Writes every file. Returns the command's arguments, and the first kernel's value."""
        knobs, folder = self.knobs, self.project.folder
        self.write(
            "kernels/reporting/value.h",
            f"#define X <x.h>\n#include X\nint ext();\n#define VALUE ({knobs['own']} + OUTSIDE"
            " + TEMPLATE + FAMILY + SWEEP + FLAG + ext() + POINT)\n",
        )
        self.write("second/x.h", f"#define OUTSIDE {knobs['outside']}\n")
        self.write("first/x.h", f"#define OUTSIDE {knobs['shadow']}\n")
        if not knobs["shadow"]:
            (folder / "first/x.h").unlink()
        defines = (
            f"#define TEMPLATE {knobs['template']}\n#define FAMILY {{{{ given }}}}\n#define POINT"
        )
        given = f"template_values=lambda point: {{'given': {knobs['family']}}}, general="
        for path, text in self.originals.items():
            self.write(path, text.replace("#define POINT", defines).replace("general=", given))
        self.write("ext.cpp", f"int ext() {{ return {knobs['archive']}; }}\n")
        subprocess.run(
            "g++ -c -fPIC ext.cpp && ar rcD libext.a ext.o", shell=True, cwd=folder, check=True
        )
        self.project.write_sweep(
            {"family": "reporting", "point": [1, 2]},
            include_dirs=["../first", "../second"],
            flags=f"-DSWEEP={knobs['sweep']}",
            libraries="../libext.a",
        )
        value = 1 + sum(knobs.values()) - (knobs["outside"] if knobs["shadow"] else 0)
        return ("kernels", f"flags=-DFLAG={knobs['flag']}"), value


def outputs(folder):
    files = (folder / "cpu/kernels").iterdir()
    return {path.name: path.read_bytes() for path in files if not path.name.startswith(".")}


def kill_after_some_writes(project, arguments, count):
    """By what the build has done, so that a seed means much the same on any machine."""

    def stamps():
        found = os.scandir(project.path("kernels"))
        return {(entry.name, entry.inode()) for entry in found if entry.name[0] != "."}

    seen, process = stamps(), project.start(*arguments)
    goal = len(seen) + count
    while process.poll() is None and len(seen := seen | stamps()) < goal:
        time.sleep(0.002)
    process.kill()
    finish(process)


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [
        pytest.param(0, 2, marks=pytest.mark.slow),
        *(pytest.param(seed, 10, marks=pytest.mark.exhaustive) for seed in (1, 2, 3)),
    ],
)
def test_any_history_of_edits_reverts_and_kills_ends_as_a_clean_build(project, seed, rounds):
    chance, editor = random.Random(seed), Editor(project)
    project.scons(*editor.apply()[0])
    history = [editor.knobs]
    for _ in range(rounds):
        for is_killed in [*[True] * chance.randint(0, 2), False]:
            if len(history) > 1 and chance.random() < 0.4:
                editor.knobs = chance.choice(history)
            else:
                editor.knobs = editor.knobs | {
                    chance.choice(list(editor.knobs)): chance.randrange(9)
                }
            history.append(editor.knobs)
            arguments, value = editor.apply()
            if is_killed:
                kill_after_some_writes(project, arguments, chance.randint(1, 6))
        project.scons(*arguments)
        assert value_of(project.libraries()[0]) == value, history
        shutil.rmtree(project.folder / "clean", ignore_errors=True)
        project.scons(*arguments, "build=clean")
        assert outputs(project.folder / "build") == outputs(project.folder / "clean"), history
