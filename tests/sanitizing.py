import os
import sys

from support import ROOT, output_of


def assert_clean(tool, program, libraries):
    """The program takes the libraries' paths, and ends by saying how many ran."""
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable]
    folders = [ROOT / "python", ROOT / "tests", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    output = output_of(*command, ROOT / "tests" / program, *libraries, env=environment)
    clean = "RACECHECK SUMMARY: 0 hazards" if tool == "racecheck" else "ERROR SUMMARY: 0 errors"
    assert clean in output, output
    assert libraries
    assert f"{len(libraries)} libraries ran" in output
