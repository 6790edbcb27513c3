import json
import shlex

from gemmery.archs import arch_named
from gemmery.pipeline.reproducers import Reproducer
from gemmery.pipeline.settings import read_settings
from support import faulty, output_of


def test_each_failed_row_has_its_command(project):
    project.write_sweep(faulty("declines", "does_not_compile"), faulty("writes_half", noisy=True))
    flags = "flags=-DTEXT='a b; $(touch hacked)'"
    arguments = ("bench", "problems=9x8x8", flags, "seed=7", "verbose=0", "max_kernels=9")
    project.scons(*arguments, succeeds=False)
    declined, unbuilt, wrong = (row["reproduce"] for row in project.rows())
    failures = json.loads(project.path("s/run.json").read_text())["failures"]
    assert (declined, [failure["reproduce"] for failure in failures]) == ("", [unbuilt, wrong])

    def words(command):
        return output_of("sh", "-c", f"printf '%s\\n' {command}", cwd=project.folder).splitlines()

    isa, only = f"isa={arch_named('cpu').isa}", "only=gemm_bf16_rcr_faulty_writes_half_1"
    assert words(wrong) == [
        "gemmery", "run", "sweep=s", "arch=cpu", isa, "flags='-DTEXT=a b; $(touch hacked)'",
        "seed=7", only, "problems=9x8x8", "options=noisy=1", "debug=1",
    ]  # fmt: skip
    program, *variables = words(unbuilt)
    again = project.scons(*variables, succeeds=False)
    assert (program, again.did) == ("scons", {"failed": 1})
    assert "no_such_function" in again.stderr
    assert not (project.folder / "hacked").exists()

    assert project.scons(*arguments, "timeout=5", succeeds=False).did == {"failed": 2}
    assert " timeout=5 " in project.rows()[-1]["reproduce"]


def test_the_variables_read_back_as_they_were():
    given = {
        "sweep": "my $sweep,b", "arch": "sm_90a", "dtype": "fp16,bf16", "layout": "rrr",
        "build": "out/a b", "devices": "0,2", "timeout": "0.00001", "flags": "-DA='x y' -O2",
        "debug": "yes", "init": "identity", "seed": "3",
    }  # fmt: skip
    settings = read_settings(given)
    words = shlex.split(" ".join(Reproducer(settings, arch_named("sm_90a")).variables))
    assert read_settings(dict(word.split("=", 1) for word in words)) == settings
    assert "build=out/a b" in words
