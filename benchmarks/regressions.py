"""Shows that `compare` passes two runs of the same code, and catches a planted slowdown.

Three sweeps run in a temporary workspace: a first, the same again, and one in which a header in the
workspace's kernels/ makes the kernels spin for a share of their own time. The exit status is 0 only
if every verdict is the right one.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gemmery.commands.workspace import init_workspace
from gemmery.compare.timings import Timing, parse_timings
from gemmery.compare.verdicts import Comparison, Verdict, compare
from gemmery.locations import DATA, PACKAGE
from gemmery.report.changes import percent

HOPPER_KERNELS = (
    "128x256x64_s4_c1x1_w2", "128x256x64_s4_c1x2_w2", "128x208x64_s5_c2x1_w2",
    "256x128x64_s4_c1x2_w2", "160x256x64_s4_c2x1_w2_swap", "128x128x64_s6_c2x1_w2_pingpong",
    "128x192x64_s5_c2x1_w1", "64x128x64_s9_c2x1_w1", "64x112x128_s4_c1x1_w1",
    "32x64x128_s9_c1x1_w1_swap",
)  # fmt: skip
HOPPER_PROBLEMS = (
    "2048x2048x2048", "4096x4096x4096", "2048x6144x4096", "2048x4096x4096", "2048x4096x14336",
    "512x6144x4096", "512x4096x14336", "128x28672x4096", "128x4096x14336", "16x28672x4096",
    "5000x3000x2000", "2304x2048x8192",
)  # fmt: skip
CPU_PROBLEMS = [f"{m}x{n}x512" for m in (96, 192, 288, 384) for n in (256, 512, 768)]
DEFAULTS = {
    "sm_90a": {
        "only": ",".join(f"*_hopper_{name}" for name in HOPPER_KERNELS),
        "problems": ",".join(HOPPER_PROBLEMS),
    },
    "cpu": {"max_kernels": "10", "problems": ",".join(CPU_PROBLEMS)},
}

# A header, a pattern for where the clock starts, and the clock. On Hopper it starts once the
# previous launch has ended, since dependent launches overlap.
PLANTS = {
    "sm_90a": (
        "common/nvidia/sm90_gemm/kernel.cuh",
        r"Accumulators accumulators = \{\};",
        "uint32_t(clock())",
    ),
    "cpu": ("cpu/gemm.hpp", r"char\* workspace = nullptr;", "omp_get_wtime()"),
}
SPIN = """
  struct SpinAtTheEnd {{
    decltype({clock}) began;
    GEMMERY_HOST_DEVICE ~SpinAtTheEnd() {{
      for (const float due = ({clock} - began) * {factor}f; {clock} - began < due;) continue;
    }}
  }} spin{{{clock}}};
"""


def plant_slowdown(workspace: Path, arch: str, share: float) -> None:
    header, start, clock = PLANTS[arch]
    wait = "" if arch == "cpu" else "gpu::wait_for_previous_grid();"
    spin = wait + SPIN.format(clock=clock, factor=1 + share)
    text, count = re.subn(start, r"\g<0>" + spin, (DATA / "kernels" / header).read_text())
    if count != 1:
        raise SystemExit(f"{header} has changed: {start} matches {count} times, not once")
    (workspace / "kernels" / header).parent.mkdir(parents=True, exist_ok=True)
    (workspace / "kernels" / header).write_text(text)


def scons(workspace: Path, *arguments: str) -> int:
    command = [sys.executable, "-m", "SCons", "-Q", *arguments]
    paths = filter(None, (str(PACKAGE.parent), os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    began = time.perf_counter()
    status = subprocess.run(command, cwd=workspace, env=environment, check=False).returncode
    print(f"Exit status {status} after {time.perf_counter() - began:.0f} s\n", flush=True)
    return status


def sweep(workspace: Path, kept: Path, *arguments: str) -> tuple[int, list[Timing]]:
    """The exit status, and the results, which move to `kept`."""
    status = scons(workspace, *arguments)
    written = list(workspace.glob("build/*/*/results.csv"))
    if not written:
        raise SystemExit("the sweep wrote no results")
    shutil.move(written[0], kept)
    timings = parse_timings(kept.read_bytes(), str(kept))
    if any(timing.status not in ("ok", "unsupported") for timing in timings):
        raise SystemExit("a kernel failed, so the exit status says nothing about speed")
    return status, timings


def summary(comparison: Comparison) -> str:
    moved = [kernel.estimate for kernel in comparison.kernels if kernel.estimate]
    if comparison.mean_change is None or comparison.all_winners is None:
        return "nothing to compare"
    changes = sorted(estimate.change for estimate in moved)
    slower = sum(kernel.verdict == Verdict.SLOWER for kernel in comparison.kernels)
    return (
        f"{slower} of {len(moved)} kernels slower; their mean {percent(comparison.mean_change)} "
        f"({percent(changes[0])} to {percent(changes[-1])}, noise up to "
        f"{percent(max(estimate.noise for estimate in moved))}); "
        f"the winners' {percent(comparison.all_winners.change)}"
    )


def demonstrate(workspace: Path, keep: Path, variables: dict[str, str], share: float) -> bool:
    init_workspace(workspace)
    common = [f"{name}={value}" for name, value in variables.items()] + ["remeasure=1"]
    first_file, second_file = keep / "first.csv", keep / "second.csv"
    _, first = sweep(workspace, first_file, *common, "bench")
    common += ["compare", f"against={first_file}"]
    same_status, second = sweep(workspace, second_file, *common)
    plant_slowdown(workspace, variables["arch"], share)
    planted_status, planted = sweep(workspace, keep / "planted.csv", *common)

    threshold = float(variables.get("threshold", 3))
    trials = (
        ("The same code, second against first", first, second, same_status, False),
        (f"Planted {share:.0%}, against first", first, planted, planted_status, True),
        (f"Planted {share:.0%}, against second", second, planted, None, True),
    )
    right = True
    for title, before, after, status, expected in trials:
        comparison = compare(before, after, "", threshold)
        verdict = "REGRESSION" if comparison.regressed else "no alarm"
        exit_status = "" if status is None else f" (scons exited with {status})"
        print(f"{title}: {verdict}{exit_status}: {summary(comparison)}")
        right &= comparison.regressed == expected and (status is None or bool(status) == expected)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "variables", nargs="*", metavar="NAME=VALUE", help="for scons; paths must be absolute"
    )
    parser.add_argument("--percent", type=float, default=5, help="the planted slowdown")
    parser.add_argument("--keep", type=Path, help="a folder for the three CSVs")
    arguments = parser.parse_intermixed_args()
    if not all("=" in variable for variable in arguments.variables):
        parser.error("a variable is NAME=VALUE")
    given = {"sweep": "bf16_rcr", "arch": "sm_90a"}
    given |= dict(variable.split("=", 1) for variable in arguments.variables)
    if given["arch"] not in PLANTS or "build" in given:
        parser.error(f"arch= must be {' or '.join(PLANTS)}, and build= is not to be given")
    with tempfile.TemporaryDirectory() as folder:
        keep = (arguments.keep or Path(folder)).resolve()
        keep.mkdir(parents=True, exist_ok=True)
        variables = DEFAULTS[given["arch"]] | given
        if not demonstrate(Path(folder, "workspace"), keep, variables, arguments.percent / 100):
            raise SystemExit("A verdict is not the expected one.")


if __name__ == "__main__":
    main()
