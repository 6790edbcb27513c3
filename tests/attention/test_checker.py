"""The checker rejects each of attention's usual faults, and passes the same kernel without one."""

import runpy
import shutil
from pathlib import Path

import pytest

from gemmery.archs import arch_named
from gemmery.bench.devices.discovery import device_for, open_device
from gemmery.bench.verification.session import Record, Session
from gemmery.bench.verification.trials import Scope
from gemmery.operations.attention import ATTENTION
from gemmery.runtime.abi import Binary

FAULTS = ["sees_one_more", "sees_one_less", "drops_a_block", "never_rescales"]
PROBLEM = {"batch": 1, "heads": 2, "kv_heads": 1, "q_len": 4, "kv_len": 1024, "head_dim": 64}


@pytest.mark.slow
def test_only_the_sound_kernel_passes(project):
    shutil.copytree(Path(__file__).with_name("flawed"), project.folder / "kernels/flawed")
    project.write_sweep(
        {"family": "flawed", "fault": ["none", *FAULTS]},
        variant={"head_dim": 64, "causal": True},
        layout="r",
        problems=[PROBLEM],
    )
    project.scons("bench", succeeds=False)
    statuses = {row["parameters"]: row["status"] for row in project.rows()}
    assert statuses == {"fault=none": "ok"} | {f"fault={fault}": "wrong" for fault in FAULTS}


@pytest.mark.parametrize(
    "cache",
    [
        pytest.param("contiguous", marks=pytest.mark.slow),
        pytest.param("none", marks=pytest.mark.exhaustive),
    ],
)
def test_one_key_at_any_edge_of_a_mask_is_noticed(project, cache):
    family = Path(__file__).with_name("off_by_one")
    shutil.copytree(family, project.folder / "kernels/off_by_one")
    variant, faults = (
        {"head_dim": 64, "cache": cache},
        runpy.run_path(family / "family.py")["FAULTS"],
    )
    project.write_sweep({"family": "off_by_one"}, variant=variant, layout="r", problems={})
    project.scons("kernels")
    binary = Binary(str(*project.libraries()))
    operation = ATTENTION.variant(variant | {"causal": False}, arch_named("cpu"), {})
    records = {fault: Record(binary, f"fault={fault}") for fault in faults}
    trials = [each for each in Scope("bf16", "r").trials(operation) if each.case.fusion]
    trials = [each for each in trials if "no_lse" not in each.case.fusion]
    device = open_device(device_for(arch_named("cpu")), project.path("verifier.so"))
    Session(device, operation, list(records.values())).run(trials)
    assert [fault for fault, record in records.items() if not record.fault] == ["none"]
    assert records["none"].taken >= len(trials)
