"""A release loads after packaging tools have rewritten its library, and not after damage."""

import json
import random
import shutil
import sys
import zipfile

import pytest

import gemmery
from gemmery.runtime.elf import read_sections
from gemmery.runtime.fingerprints import is_only_rewritten
from support import output_of

pytestmark = pytest.mark.needs("patchelf", "strip")
LONG_PATH = ("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../../../a.long.name.libs")


@pytest.fixture
def library(cpu_release, tmp_path):
    return shutil.copytree(cpu_release.path("s+t/release"), tmp_path / "release") / "lib/libdemo.so"


def recorded(library):
    return json.loads((library.parents[1] / "manifest.json").read_text())["fingerprint"]


@pytest.mark.parametrize(
    "commands",
    [
        [("strip",)],
        [("strip", "-R", ".comment")],
        [("patchelf", "--remove-rpath")],
        [("patchelf", "--set-rpath", "/x")],
        [("strip",), LONG_PATH, ("patchelf", "--add-needed", "libm.so.6", "--set-soname", "a.so")],
    ],
)
def test_it_loads(library, commands):
    kernels = gemmery.load(library).kernels
    for command in commands:
        output_of(*command, library)
    assert gemmery.load(library.parents[1]).kernels == kernels


def flipped(content, position):
    return content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :]


def test_damage_is_still_caught(library):
    pick, fingerprint, content = random.Random(0).randrange, recorded(library), library.read_bytes()
    edited = [s for s in read_sections(content) if s.name in (".dynamic", ".dynstr")]
    for position in (0, len(content) - 1, *(pick(len(content)) for _ in range(100))):
        if not any(s.offset <= position < s.offset + s.size for s in edited):
            assert not is_only_rewritten(flipped(content, position), fingerprint), position

    output_of(*LONG_PATH, library)
    content = library.read_bytes()
    assert is_only_rewritten(content, fingerprint)
    sections = {section.name: section for section in read_sections(content)}
    for name in (".text", ".rodata", ".data.rel.ro", ".rela.dyn", ".gnu.hash", ".gnu.version"):
        position = sections[name].offset + pick(sections[name].size)
        assert not is_only_rewritten(flipped(content, position), fingerprint), name
    symbol = content.index(b"gemmery_run\0", sections[".dynstr"].offset)
    for damaged in (flipped(content, symbol), content[:-2000]):
        library.write_bytes(damaged)
        with pytest.raises(gemmery.LoadError, match="is damaged"):
            gemmery.load(library.parents[1])


@pytest.mark.slow
@pytest.mark.needs("auditwheel")
def test_a_repaired_wheel_brings_its_libraries(project, tmp_path):
    source, needed = "int helper(void) { return 0; }", tmp_path / "libhelper.so"
    output_of("gcc", "-shared", "-fPIC", "-xc", "-", "-o", needed, input=source)
    project.write_sweep({"family": "cpu"}, flags="-Wl,--no-as-needed", libraries=[str(needed)])
    project.scons("package", "release_name=repaired")
    [wheel] = project.path("s/dist").glob("*.whl")
    output_of("auditwheel", "repair", "--strip", "-w", wheel.parent, wheel)
    project.scons("package", "release_name=repaired", "atomics=1")
    [repaired] = wheel.parent.glob("*manylinux*.whl")
    with zipfile.ZipFile(repaired) as archive:
        archive.extractall(tmp_path / "site")
    needed.unlink()
    program = "import numpy, ml_dtypes, repaired; x = numpy.ones((4, 4), ml_dtypes.bfloat16); "
    program += "print(repaired.gemm(x, x.T)[0, 0])"
    assert output_of(sys.executable, "-c", program, cwd=tmp_path / "site").strip() == "4"
