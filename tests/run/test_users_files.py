"""No command deletes or overwrites what it did not make for that same output."""

import shutil
import zipfile

import numpy as np
import pytest

import gemmery
from gemmery.commands import compare, merge, run
from gemmery.errors import InputError
from support import ROOT, faulty

RESULTS = ROOT / "tests/release/format_1/results.csv"


def files_under(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_packaging_exporting_and_cleaning(project):
    project.write_sweep(faulty(copy=[1, 2]))
    project.scons("package", "export", "release_name=first", "release_version=1.0")
    folder = project.path("s")
    first = {f"dist/{name}" for name in files_under(folder / "dist")}
    own = {"notes.md", "dist/SHA256SUMS", "release/README", "release/include/mine.h"}
    own |= {"export/main.cpp", "release/docs/index.html", ".draft.partial"}
    for name in own:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")
    shutil.copy(next(folder.glob("export/*_2.cpp")), folder / "export/edited.cpp")
    cmakes = '[{"directory": "/", "command": "cc -c main.c", "file": "/main.c"}]'
    (project.folder / "build/compile_commands.json").write_text(cmakes)

    second = "release_name=second", "release_version=1.1"
    project.scons("package", "export", "only=*_1", *second)
    assert files_under(folder) > own | first
    assert not [*folder.glob("release/**/*first*"), *folder.glob("export/*_2.cpp")]
    shutil.copy(project.folder / "configs/s.yaml", project.folder / "s.yaml")
    refusal = project.scons("package", "sweep=./s.yaml", succeeds=False).stderr
    assert "holds the release of configs/s.yaml" in refusal
    project.scons("-c", *second)
    assert files_under(folder) == own | first | {"export/edited.cpp"}
    assert {(folder / name).read_text() for name in own} == {"mine"}
    assert (project.folder / "build/compile_commands.json").read_text() == cmakes


def test_merging_again(cpu_release, tmp_path):
    source = [cpu_release.path("s+t/release")]
    merge.main(source, tmp_path, "both", "1.0")
    (tmp_path / "release/README").write_text("mine")
    before = files_under(tmp_path)
    merge.main(source, tmp_path, "both", "1.1")
    assert len(files_under(tmp_path) - before) == 2
    assert files_under(tmp_path) > before

    [wheel] = tmp_path.glob("dist/*1.1*.whl")
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr("both/extra.py", "")
    with pytest.raises(InputError, match="has been changed since"):
        merge.main(source, tmp_path, "both", "1.1")
    next(tmp_path.glob("dist/*1.0*.tar.gz")).write_text("mine")
    with pytest.raises(InputError, match="no merge made it"):
        merge.main(source, tmp_path, "both", "1.0")


def test_a_kill_between_two_renames_loses_nothing(cpu_release, tmp_path):
    source = [cpu_release.path("s+t/release")]
    merge.main(source, tmp_path, "", "")
    (tmp_path / "release/README").write_text("mine")
    (tmp_path / ".release.gemmery").mkdir()
    (tmp_path / "release").rename(tmp_path / ".release.gemmery/old")
    merge.main(source, tmp_path, "", "")
    assert (tmp_path / "release/README").read_text() == "mine"
    assert gemmery.load(tmp_path).kernels


def test_a_comparison_replaces_only_a_comparison(tmp_path):
    results = shutil.copy(RESULTS, tmp_path)
    (tmp_path / "link.md").symlink_to(results)
    (tmp_path / "README.md").write_text("## Mine\n")
    for path in (results, tmp_path / "link.md", tmp_path / "README.md"):
        with pytest.raises(InputError, match="holds no earlier comparison"):
            compare.main(results, results, {"markdown": str(path)})
    assert (tmp_path / "results.csv").read_bytes() == RESULTS.read_bytes()

    for _ in range(2):
        compare.main(results, results, {"markdown": str(tmp_path / "out.md")})
    assert "against" in (tmp_path / "out.md").read_text()


def test_a_dump_replaces_only_a_dump(tmp_path):
    np.savez(tmp_path / "inputs.npz", x=[1])
    with pytest.raises(InputError, match=r"inputs\.npz there is no earlier dump"):
        run.main({"dump": str(tmp_path)})
