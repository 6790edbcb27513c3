"""A cap on memory makes a problem unsupported, and stops nothing."""

import resource

from gemmery import machine
from support import faulty


def test_a_problem_past_the_cap_is_unsupported(project):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, resource.RLIM_INFINITY))

    project.environment |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    project.write_sweep(faulty(), problems="8192x8192x8,8x8x8")
    project.scons("bench", preexec_fn=cap)
    assert [row["status"] for row in project.rows()] == ["unsupported", "ok"]
    assert '"try_again": true' in project.path("s/run.json").read_text()


def test_a_batch_jobs_control_group_caps_the_memory(tmp_path, monkeypatch):
    files = {"own": "0::/job/step\n", "job/memory.max": "5000", "job/memory.stat": "anon 1000\n"}
    (tmp_path / "job/step").mkdir(parents=True)
    for name, text in (files | {"job/step/memory.max": "max"}).items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr(machine, "OWN_GROUPS", tmp_path / "own")
    assert machine.available_memory() == 4000
