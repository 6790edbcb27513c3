"""`gemmery new NAME --like FAMILY`."""

import re

import pytest

from gemmery.commands.forks import shipped_families
from gemmery.commands.workspace import add_family, init_workspace
from gemmery.pipeline.selection import select
from gemmery.pipeline.settings import read_settings
from gemmery.progress import Progress
from support import ROOT


@pytest.mark.parametrize("family", shipped_families())
def test_a_fork_has_its_own_names_and_races_the_original(tmp_path, family):
    init_workspace(tmp_path)
    add_family(tmp_path, "mine", family)
    arch = "cpu" if family.startswith("cpu") else "sm_90a"
    selection = select(read_settings({"sweep": "mine", "arch": arch}), tmp_path, Progress())
    points = {
        name: sorted(str(k.point) for k in selection.kernels if k.family.name == name)
        for name in ("mine", family)
    }
    assert len(points["mine"]) == len(points[family]) > 0
    assert all(("_mine_" in k.name) == (k.family.name == "mine") for k in selection.kernels)
    assert selection.tasks()

    def text_of(folder):
        return "".join(path.read_text() for path in folder.glob("*.*"))

    own, original = text_of(tmp_path / "kernels/mine"), text_of(ROOT / "kernels" / family)
    assert f'"{family}/' not in own
    assert '"common/nvidia/sm90_gemm/' not in own
    for namespace in set(re.findall(r"^namespace (gemmery::\w+)", original, re.MULTILINE)):
        assert not re.search(rf"{namespace}\b", own)


def test_an_edit_to_a_fork_rebuilds_only_the_fork(project):
    project.gemmery("new", "mine", "--like", "cpu")
    words = ("sweep=mine", "only=*x512x256_6x2", "problems=40x40x40")
    assert project.scons(*words, "kernels").did == {"compiled": 2}
    project.append("kernels/mine/panels.hpp", "#error the fork's own\n")
    run = project.scons(*words, "kernels", succeeds=False)
    assert run.did == {"failed": 1}
    assert [path.stem for path in project.libraries()] == ["gemm_bf16_rcr_cpu_1024x512x256_6x2"]


def test_a_fork_that_includes_a_moved_header_is_sent_to_the_changelog(project):
    project.gemmery("new", "mine", "--like", "elementwise")
    project.edit("kernels/mine/cpu.hpp", "common/cpu/vector.hpp", "cpu/vector.hpp")
    run = project.scons("sweep=mine", "only=*_mine_*", "max_kernels=1", "kernels", succeeds=False)
    assert "cpu/vector.hpp has moved under kernels/common/. CHANGELOG.md" in run.stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "arch", "only"),
    [
        ("elementwise", "cpu", "*_fp32_rrr_*_square_to_fp32_*"),
        pytest.param("hopper", "sm_90a", "*_128x256x64_*", marks=pytest.mark.needs("nvcc")),
        pytest.param(
            "hopper_quantized",
            "sm_90a",
            "*int4_g128_linear_bf16*_16x128_s8_w2",
            marks=pytest.mark.needs("nvcc"),
        ),
        pytest.param("tile", "sm_80", "*_128x64x32_*", marks=pytest.mark.needs("nvcc")),
    ],
)
def test_forks_compile(project, family, arch, only):
    project.gemmery("new", "mine", "--like", family)
    assert project.scons("sweep=mine", f"arch={arch}", f"only={only}", "kernels").did == {
        "compiled": 2
    }
