"""The shipped families have no limits, so their largest sizes are tried here.

A comment makes a family count as edited, and `package` then grows each of its sizes in turn.
"""

import json

import pytest

from support import Project

ATTENTION = "batch,heads,kv_heads,q_len,kv_len,head_dim,causal,cache\n1,2,1,200,300,64,0,none\n"
ON_THE_CPU, ON_A_GPU = pytest.mark.exhaustive, pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "sweep", "only"),
    [
        pytest.param("cpu", "bf16_rcr", "*cpu*", marks=pytest.mark.slow),
        pytest.param("cpu_quantized", "quantized", "*int4_g32_linear_bf16*", marks=ON_THE_CPU),
        pytest.param("cpu_attention", "attention", "*h64_bf16*", marks=ON_THE_CPU),
        pytest.param("hopper", "bf16_rcr", "*128x256x64_s4_c2x1_w2", marks=ON_A_GPU),
        pytest.param("hopper_quantized", "quantized", "*g32_linear_bf16_hopper*", marks=ON_A_GPU),
        pytest.param("hopper_attention", "attention", "*h64_bf16*", marks=ON_A_GPU),
    ],
)
def test_a_shipped_family_is_right_far_above_the_tuned_sizes(tmp_path, family, sweep, only):
    project = Project(tmp_path, "cpu" if family.startswith("cpu") else "sm_90a")
    project.append(f"kernels/{family}/family.py", "# This copy is edited.\n")
    (tmp_path / "attention.csv").write_text(ATTENTION)
    problems = "attention.csv" if sweep == "attention" else "64x128x256"
    project.scons(
        f"sweep={sweep}", f"only={only}", "max_kernels=1", f"problems={problems}", "package"
    )
    manifest = json.loads(project.path(f"{sweep}/release/manifest.json").read_text())
    [limits] = manifest["limits"].values()
    grown = ("q_len", "kv_len") if sweep == "attention" else ("M", "N", "K")
    assert min(limits["sizes"][name] for name in grown) >= 16384, limits
