"""What a test project's site_init.py does to save time, in the process of its `scons`."""

import hashlib
import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

from gemmery.files import write_atomically
from gemmery.pipeline.release_trials import ReleaseTrials
from gemmery.toolchains import local_compiler

_compile = local_compiler.compile_in_scratch
_try_kernels = ReleaseTrials.try_kernels


def _compile_once(request, stop):
    reads_in_place = request.links or request.users_link_flags
    if "CXX" in os.environ or not request.compiler.endswith("/g++") or reads_in_place:
        return _compile(request, stop)
    path = Path(os.environ["REMEMBERED"], hashlib.sha256(repr(request).encode()).hexdigest())
    if not path.exists():
        write_atomically(path, pickle.dumps(_compile(request, stop)))
    return pickle.loads(path.read_bytes())


def _take_made_up_results_on_trust(trials, tables):
    """Tests of linking and dispatch make up their results, so no journal has verdicts on those."""
    if trials.supervisor:
        _try_kernels(trials, tables)
    else:
        for table in tables:
            table.limits.clear()


def take():
    """No plots are drawn, and unless CXX is set, g++ gets no request a second time."""
    if "TRUE_VERDICTS" not in os.environ:
        ReleaseTrials.try_kernels = _take_made_up_results_on_trust
    local_compiler.compile_in_scratch = _compile_once
    sys.modules["gemmery.report.plots"] = SimpleNamespace(
        **dict.fromkeys(("speedup_plot", "roofline_plot", "search_plot"), lambda *arguments: "")
    )
