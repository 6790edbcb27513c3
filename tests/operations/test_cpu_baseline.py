import time

import numpy as np
import pytest

from gemmery.bench.devices.cpu import CpuDevice, describe_cpu
from gemmery.contracts.cases import Case
from gemmery.operations.gemm.baselines import host

pytest.importorskip("torch")


def taking(seconds, answer):
    return lambda device, case, sets: lambda index: time.sleep(seconds) or answer


def chosen(numpy_seconds, pytorch_seconds, side=8):
    baseline = host.faster_of(taking(numpy_seconds, "NumPy"), taking(pytorch_seconds, "PyTorch"))
    case = Case("bf16", "rcr", ("M", "N", "K"), (side,) * 3)
    return baseline.launcher(CpuDevice(describe_cpu()), case, [()])(0)


def test_the_faster_library_is_the_baseline():
    assert (chosen(0, 0.03), chosen(0.03, 0)) == ("NumPy", "PyTorch")


def test_a_hopeless_pytorch_gets_no_large_product(monkeypatch):
    monkeypatch.setattr(host, "_pytorch_is_hopeless", lambda dtype, layout: True)
    assert (chosen(0.03, 0, 2048), chosen(0.03, 0)) == ("NumPy", "PyTorch")


def test_a_sweep_races_both(project):
    project.devices = "gemmery.bench.devices.discovery:real_device"
    project.write_sweep({"family": "cpu"})
    project.scons()
    [best] = project.rows("s/best.csv")
    assert best["baseline"].startswith(f"NumPy {np.__version__}")
    assert " or PyTorch " in best["baseline"]
    assert float(best["baseline_ms"]) > 0
