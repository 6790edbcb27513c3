"""Gives one library's options the screen and the trials that a sweep's winner gets."""

import shutil
import threading
from contextlib import contextmanager

import pytest

from gemmery.archs import arch_named
from gemmery.bench.method import Candidate, Inputs
from gemmery.bench.supervisor import Supervisor
from gemmery.bench.verification.trials import Scope
from stand_ins import quick_device
from support import ROOT, Project

EITHER_ARCH = ["cpu", pytest.param("sm_90a", marks=pytest.mark.gpu)]


def project_with(family, folder, arch):
    project = Project(folder, arch)
    shutil.copytree(ROOT / "tests" / family, folder / "kernels" / family)
    return project


@contextmanager
def supervisor_for(project):
    device = quick_device(arch_named(project.arch), 0)
    with Supervisor(device, project.path("verifier.so"), 60, threading.Event()) as supervisor:
        yield supervisor


def first_failure(supervisor, operation, case, library, fault):
    """The stage at which it fails, with its measurement; or None."""
    candidate = [Candidate(library, f"fault={fault}")]
    tuned, timed = Scope.all_of(case)
    stages = {
        "screen": lambda: supervisor.screen_each(operation, case, Inputs(), candidate),
        "edge": lambda: supervisor.run_trials(operation, Scope(case.dtype, case.layout), candidate),
        "tuned": lambda: supervisor.run_trials(operation, tuned, candidate),
        "timed": lambda: supervisor.run_trials(operation, timed, candidate),
    }
    for stage, run in stages.items():
        [result] = run()
        if result.status != "ok":
            return stage, result
    return None
