import os
import platform
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from support import ROOT, Run


@dataclass
class Workspace:
    """An old commit's files, in which today's code runs."""

    commit: str
    folder: Path

    def python(self, *arguments):
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "python", ROOT / "tests", self.folder))),
            "GEMMERY_LOCKS": str(self.folder),
            "GEMMERY_DEVICES": "stand_ins:quick_device",
        }
        result = subprocess.run(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return Run(result.returncode, result.stdout, result.stderr)

    def scons(self, *arguments):
        return self.python("-m", "SCons", "-Q", *arguments)

    def gemmery(self, *arguments):
        return self.python("-m", "gemmery", *arguments)


@pytest.fixture(scope="session")
def unpack(tmp_path_factory):
    """Gives a new copy of what a commit stored."""
    if platform.machine() != "x86_64":
        pytest.skip("the stored releases are for x86-64")

    def unpack(commit):
        folder = tmp_path_factory.mktemp(commit)
        with tarfile.open(Path(__file__).with_name(f"{commit}.tar.xz")) as archive:
            archive.extractall(folder, filter="data")
        return Workspace(commit, folder)

    return unpack


@pytest.fixture(params=["337f583", "28eeb96"])
def stored(request, unpack):
    return unpack(request.param)
