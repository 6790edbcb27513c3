"""A real scheduler and real workers on 127.0.0.1, over TLS as the manual sets it up.

The build's own process has no compiler and no device.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import stand_ins
from gemmery.files import folder_lock
from stand_ins import events, wait_for
from support import ROOT, Project, faulty, finish, output_of
from workbench import value_of

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
LAPTOP = {
    "CXX": "no-such-compiler",
    "CUDA_VISIBLE_DEVICES": "",
    "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "120s",
}

FRUGAL = {
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "10s",
    "OMP_NUM_THREADS": "1",
}

pytestmark = pytest.mark.needs("distributed", "openssl")


class Cluster:
    def __init__(self, project, folder):
        self.project, self.folder, self.processes = project, folder, []
        self.tls = self._certify()
        self.scheduler = self._start("scheduler", ["scheduler", "--port", "0"], {})
        self.address = self._said("scheduler", r"Scheduler at:\s+(tls://127\.0\.0\.1:\d+)")

    def _certify(self):
        manual = (ROOT / "docs/scaling.md").read_text()
        [script] = re.findall(r"^    openssl req.*?\n\n", manual, re.MULTILINE | re.DOTALL)
        lines = output_of("sh", "-ec", f"{script}env", cwd=self.folder).splitlines()
        return dict(line.split("=", 1) for line in lines if line.startswith("DASK_"))

    def _start(self, name, arguments, environment):
        folder = self.folder / name
        folder.mkdir()
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "dask", *arguments, "--protocol", "tls", *LOOPBACK],
                cwd=folder,
                env=os.environ | self.tls | FRUGAL | {"TMPDIR": str(folder)} | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def _said(self, name, pattern):
        return wait_for(lambda: re.search(pattern, (self.folder / f"{name}.log").read_text()))[1]

    def add_worker(self, name, resources="compiler=1 CPU=1", code=None, **environment):
        """Its name is also that of its device."""
        arguments = ["worker", self.address, "--no-nanny", "--nthreads=2", "--resources", resources]
        environment = {"CUDA_VISIBLE_DEVICES": name, **environment}
        environment["PYTHONPATH"] = f"{code or self.project.package}:{ROOT / 'tests'}"
        environment["GEMMERY_LOCKS"] = str(self.project.locks)
        environment["GEMMERY_DEVICES"] = self.project.devices
        process = self._start(name, arguments, environment)
        self._said(name, "(Registered to)")
        return process

    def arguments(self, *arguments):
        self.project.environment = self.tls | FRUGAL | LAPTOP
        return (f"dask={self.address}", "timeout=120", *arguments)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("laptop"), shortcuts=False)
    stand_ins.install(project)
    project.write_sweep(
        faulty("none", "wrong_when_m_is_33", "does_not_compile"), problems="8x8x8,33x8x8"
    )
    return project


@pytest.fixture(scope="module")
def cluster(laptop, tmp_path_factory):
    """With one lasting worker, whose compiler logs when it starts and ends."""
    cluster = Cluster(laptop, tmp_path_factory.mktemp("cluster"))
    try:
        compiler = script(
            cluster.folder / "logging-g++",
            f'[ "$1" = -v ] && exec g++ -v\necho 1 >> {cluster.folder}/compiles\ng++ "$@"\n'
            f"status=$?\necho -1 >> {cluster.folder}/compiles\nexit $status",
        )
        cluster.add_worker("a1", "compiler=2 CPU=1", CXX=compiler, AWAIT_IN_SCREEN="a-stalling|s")
        yield cluster
    finally:
        cluster.close()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def outcome(project, build):
    folder = project.folder / build / "cpu"
    columns = ("kernel", "sizes", "status", "detail", "barred", "library_sha256", "compiler")
    rows = [[row[c] for c in columns] for row in project.rows(folder / "s/results.csv")]
    return {path.name: path.read_bytes() for path in folder.glob("kernels/*.so")}, rows


@pytest.mark.slow
def test_a_sweep_outlives_a_worker_and_matches_a_local_run(laptop, cluster):
    build = laptop.start(*cluster.arguments("bench", "arch="))
    wait_for(lambda: events(laptop, "screen"))  # which is held up until the second worker has one
    doomed = cluster.add_worker("a-stalling")
    wait_for(lambda: any(event.device == "a-stalling" for event in events(laptop, "screen")))
    doomed.kill()
    run = finish(build)
    assert run.did == {"compiled": 2, "measured": 4, "finals": 2, "failed": 2}, run.output
    assert "workers give arch=cpu" in run.stderr
    assert "moved its work: its Dask worker has gone" in run.stderr
    loaded = {Path(event.libraries[0]) for event in events(laptop, "screen")}
    assert all(path.is_relative_to(cluster.folder) for path in loaded)
    assert f"dask={cluster.address}" in laptop.rows()[0]["reproduce"]
    assert laptop.rows("s/best.csv")[0]["flops"] == "1"

    laptop.environment = FRUGAL | {"CUDA_VISIBLE_DEVICES": "a1"}
    assert laptop.scons("bench", "build=local", succeeds=False).did == run.did
    assert outcome(laptop, "build") == outcome(laptop, "local")
    assert [row[2] for row in outcome(laptop, "build")[1]] == [
        "build_failed", "ok", "ok", "build_failed", "ok", "wrong",
    ]  # fmt: skip
    # The identities agree too, so what the cluster made is up to date here.
    laptop.environment["CXX"] = str(cluster.folder / "logging-g++")
    assert laptop.scons("bench", succeeds=False).did == {"failed": 2}


@pytest.mark.slow
def test_a_release_is_built_and_checked_there_within_j(laptop, cluster):
    stand_ins.log_of(laptop).write_text("a-stalling|s|-\n")
    (cluster.folder / "compiles").write_text("")
    laptop.scons(*cluster.arguments("package", "only=*none*", "-j1"))
    assert '"linked_library_checked": true' in laptop.path("s/release/manifest.json").read_text()
    assert events(laptop, "open")[-1].device == "a1"
    changes = (cluster.folder / "compiles").read_text().split()
    assert len(changes) >= 4  # the dispatch, and the link
    assert changes == ["1", "-1"] * (len(changes) // 2)


@pytest.mark.slow
def test_unlike_workers_are_refused_and_one_that_joins_takes_over(laptop, cluster, tmp_path):
    """This pair's compiler and model win the tie with the lasting worker's, which is refused."""
    compiler = script(
        tmp_path / "g++",
        '[ "$1" = -v ] && echo "later version 99" && exit\n'
        f'[ -z "$STALL" ] && exec g++ "$@"\ntouch {tmp_path}/stalled\n'
        "while kill -0 $PPID; do sleep 0.1; done",
    )
    older = shutil.copytree(laptop.package, tmp_path / "python")
    laptop.append(older / "gemmery/__init__.py", '__version__ = "0.0.9"\n')
    outdated = cluster.add_worker("z0", code=older, CXX=compiler)
    stand_ins.log_of(laptop).write_text("")
    first = cluster.add_worker("z1", CXX=compiler, STALL="1")
    build = laptop.start(*cluster.arguments("bench", "only=*none*", "build=later", "seed=1"))
    wait_for((tmp_path / "stalled").exists)
    first.kill()
    first.wait()
    second = cluster.add_worker("z2", CXX=compiler)
    run = finish(build)
    second.kill()
    outdated.kill()
    assert run.did == {"compiled": 1, "measured": 2, "finals": 2}, run.output
    assert {event.device for event in events(laptop)} == {"z2"}
    for resource, has in (
        ("compiler", "Gemmery 0.0.9"),
        ("CPU", "Gemmery 0.0.9"),
        ("compiler", ".* uses later version 99"),
        ("CPU", "Model a .* uses Model z"),
    ):
        assert re.search(f"Refused the {resource} of worker tls://.*: it has {has}", run.stderr)


def test_a_killed_build_frees_its_device(laptop, cluster):
    stand_ins.log_of(laptop).write_text("")  # so the screen waits for ever
    build = laptop.start(*cluster.arguments("bench", "only=*none*", "seed=2", "timeout=600"))
    wait_for(lambda: events(laptop, "screen"))
    build.send_signal(signal.SIGKILL)
    finish(build)
    give_up = threading.Event()
    timer = threading.Timer(120, give_up.set)
    timer.start()
    with folder_lock(laptop.locks / "gemmery-a1.lock", lambda: None, give_up):
        timer.cancel()
        assert not list((cluster.folder / "a1").rglob("*.so"))


@pytest.mark.exhaustive
def test_outside_files_travel_or_are_checked_there(laptop, cluster, tmp_path):
    family = shutil.copytree(ROOT / "tests/reporting", laptop.folder / "kernels/reporting")
    (family / "value.h").write_text(
        f'#define X <x.h>\n#include X\n#include "{tmp_path}/y.h"\n#define VALUE (FROM_X + FROM_Y)\n'
    )
    laptop.write_sweep({"family": "reporting"}, name="outside", include_dirs=str(tmp_path))
    for x, y in ((1, 10), (2, 10), (2, 20)):
        (tmp_path / "x.h").write_text(f"#define FROM_X {x}\n")
        (tmp_path / "y.h").write_text(f"#define FROM_Y {y}\n")
        assert laptop.scons(*cluster.arguments("sweep=outside", "kernels")).did == {"compiled": 1}
        assert value_of(laptop.libraries("*reporting*")[0]) == x + y


@pytest.mark.exhaustive
def test_a_fatal_compile_kills_three_workers_at_most(laptop, tmp_path):
    own = Cluster(laptop, tmp_path)
    try:
        fatal = script(tmp_path / "g++", '[ "$1" = -v ] && exec g++ -v\nkill -9 $PPID')
        workers = [own.add_worker(f"w{i}", CXX=fatal) for i in range(5)]
        arguments = own.arguments("kernels", "only=*none*", "build=fatal")
        assert "3 workers in a row died" in laptop.scons(*arguments, succeeds=False).stderr
        assert sum(worker.poll() is not None for worker in workers) == 3
    finally:
        own.close()
