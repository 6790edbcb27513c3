"""A copy of the checkout, in which tests run the real `scons`."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from gemmery.runtime.dtypes import numpy_type
from gemmery.toolchains.trailer import read_intact

ROOT = Path(__file__).parents[1]
KINDS = [(dtype, layout) for dtype in ("fp16", "bf16") for layout in ("rcr", "rrr", "crr", "ccr")]
_COUNTS = r"(\d+) compiled, (\d+) cached, (\d+) measured, (\d+) final rounds, (\d+) failed"


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def did(self):
        """The closing counts that are not zero."""
        [counts] = re.findall(_COUNTS, self.stdout)
        names = ("compiled", "cached", "measured", "finals", "failed")
        return {name: int(count) for name, count in zip(names, counts, strict=True) if int(count)}


class Project:
    def __init__(self, folder, arch="cpu", shortcuts=True):
        self.folder, self.arch = folder, arch
        for name in ("kernels", "configs"):
            shutil.copytree(ROOT / name, folder / name)
        shutil.copytree(ROOT / "tests/faulty", folder / "kernels/faulty")
        shutil.copy(ROOT / "SConstruct", folder)
        (folder / "site_scons").mkdir()
        shutil.copy(ROOT / "site_scons/site_init.py", folder / "site_scons")
        if shortcuts:
            self.append("site_scons/site_init.py", "import shortcuts\nshortcuts.take()\n")
        self.package = ROOT / "python"
        self.locks = folder / "locks"  # it takes no turns with other tests' builds
        self.devices = "stand_ins:quick_device"
        self.environment = {}

    def copy_gemmery(self):
        """For a test whose very subject is an edit to Gemmery's own source."""
        for name in ("python", "examples", "site_scons/site_tools"):
            shutil.copytree(ROOT / name, self.folder / name, dirs_exist_ok=True)
        self.package = self.folder / "python"

    def variables(self):
        own = {
            "GEMMERY_LOCKS": str(self.locks),
            "GEMMERY_DEVICES": self.devices,
            "PYTHONPATH": self.python_path,
        }
        return os.environ | own | self.environment

    def write_sweep(self, *spaces, name="s", problems="32x32x32", **keys):
        sweep = {"dtype": "bf16", "layout": "rcr", "problems": problems, "spaces": spaces, **keys}
        (self.folder / f"configs/{name}.yaml").write_text(json.dumps(sweep))

    def start(self, *arguments, **options):
        return subprocess.Popen(
            [sys.executable, "-m", "SCons", "sweep=s", f"arch={self.arch}", *arguments],
            cwd=self.folder,
            env=self.variables(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def scons(self, *arguments, succeeds=True, **options):
        run = finish(self.start(*arguments, **options))
        assert (run.status == 0) == succeeds, run.output
        assert "Traceback" not in run.output, run.output
        return run

    def gemmery(self, *arguments, succeeds=True, before=()):
        result = subprocess.run(
            [*before, sys.executable, "-m", "gemmery", *arguments],
            cwd=self.folder,
            env=self.variables(),
            capture_output=True,
            text=True,
            check=False,
        )
        run = Run(result.returncode, result.stdout, result.stderr)
        assert (run.status == 0) == succeeds, run.output
        assert "Traceback" not in run.output, run.output
        return run

    def python(self, *arguments):
        return output_of(sys.executable, *arguments, cwd=self.folder, env=self.variables())

    def make_up_results(self, sweep, libraries):
        """Each library wins a problem, for tests of packaging with no device."""
        columns = (ROOT / "tests/release/format_1/results.csv").read_text().splitlines()[0]
        lines = [columns]
        for index, path in enumerate(libraries):
            cells = {"kernel": path.stem, "M": 16 << 8 * index, "N": 64, "K": 64, "status": "ok"}
            cells |= {
                "latency_ms": 1,
                "cost": 1,
                "library_sha256": read_intact(path).sha256,
                "format": 1,
            }
            lines.append(",".join(str(cells.get(column, "")) for column in columns.split(",")))
        self.path(sweep).mkdir(exist_ok=True)
        self.path(f"{sweep}/results.csv").write_text("\n".join(lines))

    @property
    def python_path(self):
        return os.pathsep.join(
            [str(self.package), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
        )

    def selftest(self, sweeps, *arguments, **options):
        """The names of the kernels that passed."""
        run = self.gemmery(
            "selftest", f"sweep={sweeps}", f"arch={self.arch}", *arguments, **options
        )
        return re.findall(r"^ok (\w+)", run.stdout, re.MULTILINE)

    def path(self, name):
        return self.folder / "build" / self.arch / name

    def libraries(self, pattern="*"):
        return sorted(self.path("kernels").glob(f"{pattern}.so"))

    def rows(self, name="s/results.csv"):
        with self.path(name).open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)

    def use_rocm(self, rocm):
        self.environment["ROCM_PATH"] = str(rocm)

    def use_modelled_hopper(self, toolkit):
        self.arch, self.devices = "sm_90a", "stand_ins:modelled_hopper"
        self.environment["NVCC"] = str(toolkit / "bin/nvcc")

    def lose_device(self):
        self.devices = "stand_ins:no_device"

    def stamps(self):
        """When each output was last written."""
        files = (p for p in (self.folder / "build").rglob("*") if p.is_file())
        bookkeeping = ("sconsign", "journal", ".cache")
        return {p: p.stat().st_mtime_ns for p in files if not any(b in str(p) for b in bookkeeping)}

    def wrap_compiler(self, script):
        """Makes the compiler a shell script, which ends by running g++."""
        path = self.folder / "wrapped-g++"
        path.write_text(f'#!/bin/sh\n{script}\nexec g++ "$@"\n')
        path.chmod(0o755)
        self.environment["CXX"] = str(path)


def finish(process):
    stdout, stderr = process.communicate(timeout=600)
    return Run(process.returncode, stdout, stderr)


def shared_file(name):
    """From the reference material beside the checkout."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def faulty(*faults, **parameters):
    return {"family": "faulty", "fault": faults or "none", **parameters}


def integers(shape, dtype="bf16", seed=0):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(numpy_type(dtype))


def product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
