"""Builds a CUDA toolkit whose compiler and runtime are the host model in hopper_model/."""

import os
import re
import shutil
from pathlib import Path

from gemmery.toolchains.nvcc import find_nvcc
from gemmery.toolchains.toolchain import program_output
from support import ROOT, output_of

SONAME = "libcudart.so.0"  # It differs from a real runtime's, which a test may have loaded.


def real_headers():
    plan = program_output(find_nvcc(), "--dryrun", "-x", "cu", "-E", os.devnull)
    return Path(re.findall(r'^#\$ INCLUDES="-I([^"]+)"', plan, re.MULTILINE)[0]).resolve()


def build_toolkit(folder):
    shutil.copytree(ROOT / "tests/hopper_model", folder)
    (folder / "cuda").symlink_to(real_headers())
    (folder / "lib").mkdir()
    output_of(
        "g++", "-std=c++17", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", "-shared",
        "-fno-strict-aliasing", "-fno-semantic-interposition", "-Icuda",
        f"-I{ROOT}/tests/model_parts", *folder.glob("*.cpp"), "-o", f"lib/{SONAME}",
        f"-Wl,-soname,{SONAME}", cwd=folder,
    )  # fmt: skip
    (folder / "lib/libcudart.so.13").symlink_to(SONAME)
    return folder
