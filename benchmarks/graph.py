"""What a build with nothing to do costs, beside a bare SCons graph; and what listing costs.

The kernels are the cpu family's, with their real headers and includes. To save an hour, a stand-in
compiler gives them all the bytes of one real library; a no-op never runs the compiler.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gemmery.locations import DATA

BARE = """
DefaultEnvironment(tools=[])
env = Environment(tools=[], BUILDERS={"Make": Builder(action="echo > $TARGET")})
for i in range(1000):
    node = env.Value(str(i))
    for suffix in ("hpp", "so", "csv"):
        node = env.Make(f"out/{i}.{suffix}", node)
"""
STAND_IN = """#!/bin/sh
[ "$1" = -v ] && exec g++ -v
[ -f "$0.so" ] && exec cp "$0.so" output
g++ "$@" && cp output "$0.so"
"""
LISTED = {
    "family": "hopper",
    "tile_m": {"min": 8, "max": 256, "step": 8},
    "tile_n": {"min": 8, "max": 256, "step": 8},
    "tile_k": 64,
    "swap": [False, True],
    "consumers": [1, 2],
    "ping_pong": [False, True],
    "cluster_m": [1, 2, 4],
    "cluster_n": [1, 2, 4],
    "stages": {"min": 2, "max": 10},
}


def scons(folder: Path, *arguments: str) -> tuple[float, float, str]:
    """Seconds, peak megabytes and the output."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment["CXX"] = str(folder / "compiler")
    began = time.perf_counter()
    command = [sys.executable, "-m", "SCons", "-Q", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        log.seek(0)
        output = log.read()
    if status:
        raise SystemExit(output)
    return seconds, usage.ru_maxrss / 1024, output


def write_sweep(folder: Path, space: object) -> None:
    problems = "64x64x64,96x64x64,128x64x64,256x64x64"
    sweep = {"dtype": "bf16", "layout": "rcr", "problems": problems, "spaces": [space]}
    (folder / "s.json").write_text(json.dumps(sweep))


def main(bare: Path, ours: Path) -> None:
    (bare / "SConstruct").write_text(BARE)
    scons(bare)
    for name in ("site_scons", "python", "kernels"):
        shutil.copytree(DATA / name, ours / name)
    shutil.copy(DATA / "SConstruct", ours)
    (ours / "compiler").write_text(STAND_IN)
    (ours / "compiler").chmod(0o755)

    write_sweep(ours, LISTED)
    listings = [
        scons(ours, "sweep=s.json", "arch=sm_90a", "dtype=fp16,bf16", "list") for _ in range(3)
    ]
    names = listings[0][2].count("_rcr_hopper_")
    print(
        f"Listing {names:,} kernels of 1,327,104 points: "
        f"{statistics.median(s for s, _, _ in listings):.2f} s"
    )

    for thousands in (1, 10):
        widths = [64 * (i + 1) for i in range(thousands)]
        write_sweep(ours, {"family": "cpu", "block_m": {"min": 1, "max": 1000}, "block_n": widths})
        arguments = ("sweep=s.json", "arch=cpu")
        scons(ours, *arguments, "kernels", "max_kernels=1")
        scons(ours, *arguments)
        runs = [(scons(bare), scons(ours, *arguments)) for _ in range(5)]
        if not all("0 compiled, 0 cached, 0 measured" in run[2] for _, run in runs):
            raise SystemExit("that was no no-op")
        floor, seconds = (
            statistics.median(run[0] for run in side) for side in zip(*runs, strict=True)
        )
        print(
            f"No-op with {thousands},000 kernels: {seconds:.2f} s and {runs[0][1][1]:.0f} MB; "
            f"{seconds / floor:.2f}x the {floor:.2f} s of 3,000 bare nodes"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        main(Path(first), Path(second))
