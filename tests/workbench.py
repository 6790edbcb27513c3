"""Builds the `reporting` family in this process, with the steps that SCons would run."""

import json
import re
import shutil

import pytest

import gemmery
from gemmery.codegen.headers import render_header
from gemmery.pipeline.compilation import Unit
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.pipeline.steps import Steps
from gemmery.progress import Progress
from gemmery.release.identity import Identity
from gemmery.release.link import KernelObject, link_release
from support import ROOT, integers, output_of


class Workbench:
    def __init__(self, folder, arch="cpu", shares_files=True):
        self.folder, self.arch, self.shares_files = folder, arch, shares_files
        shutil.copytree(ROOT / "tests/reporting", folder / "kernels/reporting")
        self.sweep()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        return path

    def source(self, text):
        self.write("kernels/reporting/value.h", text)

    def sweep(self, points=1, **keys):
        space = {"family": "reporting", "point": points}
        self.write(
            "s.json", json.dumps({"dtype": "bf16", "layout": "rcr", "spaces": space, **keys})
        )

    def library(self, name, text):
        """A static or a shared library, from C++."""
        source, path = self.write(f"{name}.cpp", text), self.folder / name
        output_of("g++", "-fPIC", "-c", source, "-o", f"{path}.o")
        path.unlink(missing_ok=True)
        shared = ("g++", "-shared", f"{path}.o", "-o", path)
        output_of(*(("ar", "rcD", path, f"{path}.o") if path.suffix == ".a" else shared))

    def prepare(self, **variables):
        defaults = {"sweep": str(self.folder / "s.json"), "build": str(self.folder / "build")}
        settings, progress = read_settings(defaults | {"arch": self.arch} | variables), Progress()
        selection = select(settings, self.folder, progress)
        self.steps = Steps(settings, selection, self.folder, progress)
        self.steps.backend.shares_files = self.shares_files
        self.units = [
            Unit(
                selection.kernel_file(k, ".hpp"), render_header(k, selection.arch), k.name, k.flags
            )
            for k in selection.kernels
        ]
        self.paths = [unit.path.with_suffix(".so") for unit in self.units]

    def build(self, **variables):
        """What it did, as in "compiled"; or its first error."""
        self.prepare(**variables)
        libraries = self.steps.libraries
        for unit, path in zip(self.units, self.paths, strict=True):
            if libraries.changes(unit, path.with_suffix(".deps")):
                libraries.make(unit, path)
        return next(iter(libraries.errors.values()), " ".join(+self.steps.progress.counts))

    def value(self):
        return value_of(self.paths[0])

    def release(self):
        """Its kernels linked into one library, with a dispatch that only knows their names."""
        names, compilation = [unit.kernel for unit in self.units], self.steps.compilation
        text = '#include "common/exports.hpp"\n' + "".join(
            f"namespace {name} {{ extern gemmery::Kernel kernel; }}\n" for name in names
        )
        text += f"""const gemmery::Catalogue& gemmery::catalogue() {{
          static const Kernel* const kernels[] = {{{", ".join(f"&{n}::kernel" for n in names)}}};
          static const Catalogue all = {{kernels, {len(names)}, nullptr}};
          return all;
        }}"""
        dispatch = compilation.compile(Unit(self.folder / "d.cpp", text, is_dispatch=True))
        assert dispatch.entry, dispatch.log
        objects = {
            u.kernel: KernelObject(
                u.path.with_suffix(".o").read_bytes(), compilation.placed(u.flags)
            )
            for u in self.units
        }
        identity = Identity.of("linked", "1", self.steps.selection.arch)
        linked = link_release(
            identity,
            dispatch.entry.object_file,
            objects,
            self.steps.toolchain,
            self.steps.backend.compile,
        )
        (path := self.folder / "linked.so").write_bytes(linked.library)
        return path

    def released_values(self):
        path = self.release()
        return [value_of(path, kernel=unit.kernel) for unit in self.units]


def value_of(library, **choice):
    with pytest.raises(gemmery.UnsupportedError, match="value: ") as refusal:
        gemmery.load(library).gemm(integers((8, 8)), integers((8, 8)).T, **choice)
    return int(re.findall(r"value: (\d+)", str(refusal.value))[0])
