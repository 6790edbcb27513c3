"""Include folders, flags and libraries that families and sweeps declare; and outsized input."""

import json
import shutil

import pytest

from gemmery.archs import arch_named
from gemmery.errors import InputError
from gemmery.families import Families
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress
from gemmery.sweep import expansion
from gemmery.sweep.documents import read_document
from gemmery.sweep.sweeps import find_sweep, read_sweep
from gemmery.toolchains.flags import with_absolute_paths
from support import ROOT

CPU = arch_named("cpu")


def write(path, *spaces, **keys):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"dtype": "bf16", "layout": "rcr", "spaces": spaces, **keys}))
    return path


def flags_of(folder, *paths, arch=CPU):
    families = Families([folder, ROOT / "kernels"])
    sweeps = [read_sweep(path, arch, families, {}) for path in paths]
    return {k.family.name: k.flags for k in expansion.expand(sweeps, arch).kernels.values()}


def declare(folder, fields):
    family = shutil.copytree(ROOT / "examples/families/my_gemm", folder / "my_gemm")
    with (family / "family.py").open("a") as file:
        file.write(f"import dataclasses\nFAMILY = dataclasses.replace(FAMILY, {fields})\n")
    return write(folder / "s.yaml", {"family": "my_gemm"}, {"family": "cpu"})


def test_a_familys_declarations_reach_only_its_kernels(tmp_path):
    sweep = declare(
        tmp_path,
        "include_dirs=['..'], libraries=('m', 'x.a'), "
        "flags={'cpu': ['-DCPU'], 'nvidia': ['-DGPU'], 'sm_90a': []}",
    )
    (archive := tmp_path / "my_gemm/x.a").touch()
    folders, libraries = ("-I", str(tmp_path)), ("-l", "m", str(archive))
    assert flags_of(tmp_path, sweep) == {"my_gemm": (*folders, "-DCPU", *libraries), "cpu": ()}
    for arch, flags in (("sm_80", ["-DGPU"]), ("sm_90a", [])):
        found = flags_of(tmp_path, sweep, arch=arch_named(arch))
        assert found == {"my_gemm": (*folders, *flags, *libraries)}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ("flags='-O2'", "flags must be a tuple"),
        ("flags={'cuda': ['-O2']}", "unknown arch in flags 'cuda'"),
        ("libraries=[1]", "1 is no str"),
        ("include_dirs=['gone']", "family.py: include_dirs: there is no .*my_gemm/gone"),
        ("libraries=['lib/ext']", "neither a name"),
        ("flags=['-march=native']", "would differ between machines"),
        ("flags=['-I']", "-I needs a value"),
    ],
)
def test_a_slip_in_a_declaration(tmp_path, fields, words):
    with pytest.raises(InputError, match=words):
        flags_of(tmp_path, declare(tmp_path, fields))


def test_paths_are_relative_to_the_file_that_holds_them(tmp_path):
    (tmp_path / "base/a $b").mkdir(parents=True)
    write(tmp_path / "base/base.yaml", include_dirs="a $b", flags="-DBASE")
    own = {"cpu": ["-Ihere -DX='1 2'"], "amd": "-DAMD"}
    sweep = write(tmp_path / "s.yaml", {"family": "cpu"}, extends="base/base.yaml", flags=own)
    assert flags_of(tmp_path, sweep)["cpu"] == (
        "-I", f"{tmp_path}/base/a $b", "-I", f"{tmp_path}/here", "-DX=1 2",
    )  # fmt: skip


def test_joined_sweeps_keep_their_flags_apart(tmp_path):
    first = write(tmp_path / "a.yaml", {"family": "cpu"}, flags="-DA")
    same = write(tmp_path / "elsewhere/b.yaml", {"family": "cpu"}, flags=["-DA"])
    other = write(tmp_path / "c.yaml", {"family": "my_gemm"})
    declare(tmp_path, "")
    assert flags_of(tmp_path, first, same, other) == {"cpu": ("-DA",), "my_gemm": ()}
    with pytest.raises(InputError, match=r"both with \[-DA\] and with \[\]"):
        flags_of(tmp_path, first, tmp_path / "s.yaml")


def test_only_paths_are_anchored(tmp_path):
    (tmp_path / "more").write_text("--include-path=b -isystem /c")
    kept = ("-lineinfo", "-Xptxas", "-Ix", "-D", "F=x.a", "-include", "cstdint")
    assert with_absolute_paths(["-La", "@more", *kept], tmp_path) == (
        "-L", f"{tmp_path}/a", "-I", f"{tmp_path}/b", "-isystem", "/c", *kept,
    )  # fmt: skip


def test_a_tilde_that_names_no_user_is_part_of_the_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sweep = write(tmp_path / "~$s.yaml", {"family": "cpu"})
    assert find_sweep("~$s.yaml", []).samefile(sweep)
    assert read_settings({"build": "~$build"}).build == tmp_path / "~$build"
    with pytest.raises(InputError, match=r"there is no file '~\$shapes.csv'"):
        read_sweep(sweep, CPU, Families([ROOT / "kernels"]), {"problems": "~$shapes.csv"})


def test_aliases_that_fit_in_bytes_but_not_in_values(tmp_path):
    levels = "".join(f"a{i}: &a{i} [{f'*a{i - 1}, ' * 9}]\n" for i in range(1, 7))
    (tmp_path / "s.yaml").write_text(f"a0: &a0 [1, 1, 1, 1]\n{levels}")
    with pytest.raises(InputError, match="500,000 values"):
        read_document(tmp_path / "s.yaml")


def test_a_long_expansion_shows_its_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(expansion, "_QUIET_SECONDS", -1)
    path = write(tmp_path / "s.yaml", {"family": "cpu", "block_m": {"min": 8190, "max": 9189}})
    sweep = read_sweep(path, CPU, Families([ROOT / "kernels"]), {})
    assert len(expansion.expand([sweep], CPU, progress=Progress()).kernels) == 3
    assert "Checking 1,000 points" in capsys.readouterr().err
