"""What a release needs of the machine that loads it, and what it says when that is missing."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemmery
from gemmery.runtime import loader
from gemmery.runtime.elf import read_library
from support import ROOT, output_of

# The least that gemmery.load takes for a library.
LIBRARY = """
int needed(void);
int gemmery_abi_version(void) { return needed(); }
int gemmery_kernel_count(void) { return 1; }
const char* gemmery_kernel_name(int i) { return "k"; }
const char* gemmery_last_error(void) { return ""; }
const char* gemmery_kernel_traits(int i) { return %s; }
"""


@pytest.fixture
def release(cpu_release, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_by_checksum", {})
    return shutil.copytree(cpu_release.path("s+t/release"), tmp_path / "release")


@pytest.fixture
def user_of(cpu_release, tmp_path):
    """Builds a library that needs another, which it finds in that one's folder."""
    traits = json.loads(cpu_release.path("s+t/release/manifest.json").read_text())["kernels"]
    source = LIBRARY % json.dumps(json.dumps(next(iter(traits.values()))))
    return lambda needed: build(tmp_path / "k.so", source, needed, f"-Wl,-rpath,{needed.parent}")


def build(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    output_of("gcc", "-shared", "-fPIC", "-xc", "-", "-xnone", *flags, "-o", path, input=source)
    return path


def needed_library(path, soname, version=None):
    script = path.with_name("versions.map")
    path.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f"{version or ''} {{ global: *; }};")
    flags = f"-Wl,-soname,{soname},--version-script={script}"
    return build(path, "int needed(void) { return 1; }", flags)


def edit_manifest(release, edit):
    manifest = json.loads((release / "manifest.json").read_text())
    edit(manifest)
    (release / "manifest.json").write_text(json.dumps(manifest))


def run_python(program, *arguments, path=(), **variables):
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT / "python", *path]))
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_the_manifest_records_what_readelf_finds(release):
    requires = json.loads((release / "manifest.json").read_text())["requires"]
    listing = output_of("readelf", "--dynamic", "--version-info", "-W", release / "lib/libdemo.so")
    assert set(requires["libraries"]) == set(re.findall(r"NEEDED.*\[(.*)\]", listing))
    versions = re.findall(r"Name: (\S+)", listing)
    assert sorted(v for each in requires["libraries"].values() for v in each) == sorted(versions)
    newest = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", listing)))
    assert (requires["glibc"], requires["driver"]) == (f"2.{newest}", None)
    assert "libgomp.so.1" in requires["libraries"]


def test_a_manifest_that_records_nothing_still_loads(release):
    edit_manifest(release, lambda manifest: manifest.pop("requires"))
    assert gemmery.load(release).kernels


def test_a_python_with_no_memfd_create_loads(release, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert gemmery.load(release).kernels


def test_a_newer_glibc_is_named(release, user_of, tmp_path):
    edit_manifest(release, lambda manifest: manifest["requires"].update(glibc="2.100"))
    bare = user_of(needed_library(tmp_path / "libnew.so", "libnew.so", "GLIBC_2.100"))
    for path in (release, bare):
        words = f"needs glibc 2.100, and this machine has {platform.libc_ver()[1]}"
        with pytest.raises(gemmery.LoadError, match=re.escape(words)):
            gemmery.load(path)


def test_a_library_that_is_missing_or_too_old_is_named(user_of, tmp_path):
    needed = needed_library(tmp_path / "gone/libext.so.3", "libext.so.3")
    library = user_of(needed)
    needed.unlink()
    with pytest.raises(gemmery.LoadError, match=r"k\.so needs libext\.so\.3, which cannot be"):
        gemmery.load(library)

    needed = needed_library(tmp_path / "gone/libstdc++.so.6", "libstdc++.so.6", "GLIBCXX_3.4.99")
    library = user_of(needed)
    needed.unlink()
    with pytest.raises(gemmery.LoadError, match=r"a newer libstdc\+\+.*has GLIBCXX_3\.4\.99"):
        gemmery.load(library)


def test_a_spare_library_beside_it_is_used_where_the_machine_has_none(user_of, tmp_path):
    needed = needed_library(tmp_path / "gone/libspare.so.1", "libspare.so.1")
    library = user_of(needed)
    needed.rename(tmp_path / needed.name)
    assert gemmery.load(library).kernels == ("k",)


@pytest.mark.parametrize(("cuda", "loads"), [("13.0", False), ("12.8", True)])
def test_a_driver_older_than_the_toolkits_major_version_is_named(release, tmp_path, cuda, loads):
    needs = {"cuda": cuda, "driver": "an NVIDIA driver for CUDA 13 (580 or later)"}
    edit_manifest(release, lambda manifest: manifest["requires"].update(needs))
    build(tmp_path / "libcuda.so.1", Path(__file__).with_name("old_driver.c").read_text())
    program = "import sys, gemmery; gemmery.load(sys.argv[1])"
    result = run_python(program, release, LD_LIBRARY_PATH=str(tmp_path))
    assert (result.returncode == 0) == loads, result.stderr
    assert loads or "(580 or later), and this machine's stops at CUDA 12.2" in result.stderr


@pytest.mark.parametrize("home", ["torch", "_rocm_sdk_core"])
@pytest.mark.parametrize(("pytorchs", "runtimes"), [(6, 1), (7, 2)])
def test_an_amd_library_loaded_first_shares_pytorchs_hip(
    user_of, tmp_path, home, pytorchs, runtimes
):
    library = user_of(needed_library(tmp_path / "rocm/libamdhip64.so.6", "libamdhip64.so.6"))
    own = tmp_path / f"site/{home}/lib/libamdhip64.so"
    needed_library(own, f"libamdhip64.so.{pytorchs}")
    for package in ("torch", home):
        (tmp_path / "site" / package).mkdir(exist_ok=True)
        (tmp_path / f"site/{package}/__init__.py").write_text(
            f"import ctypes; ctypes.CDLL({str(own)!r})"
        )
    program = (
        "import sys, gemmery; gemmery.load(sys.argv[1]); assert 'torch' not in sys.modules\n"
        "import torch\n"
        "print(len({line.split()[-1] for line in open('/proc/self/maps') if 'amdhip' in line}))"
    )
    result = run_python(program, library, path=[tmp_path / "site"])
    assert result.stdout == f"{runtimes}\n", result.stderr
    assert ("PyTorch has libamdhip64.so.7" in result.stderr) == (runtimes == 2)


def test_damaged_section_headers_give_one_kind_of_error(cpu_release):
    whole = cpu_release.path("s+t/release/lib/libdemo.so").read_bytes()
    table, refusals = int.from_bytes(whole[40:48], "little"), set()
    for at in (*range(16, 64), *range(table, len(whole), 4)):
        try:
            read_library(whole[:at] + b"\xff" + whole[at + 1 :])
        except ValueError as error:
            refusals.add(str(error))
    assert refusals == {"is truncated", "is truncated or damaged"}
