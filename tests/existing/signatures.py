"""Sweeps that each use many features of a kernel block, for the cpu and for GPUs."""

import json

import gemmery
from workbench import Workbench

# y = mask ? (x + bias) / sqrt(n) + table[i % 4] + shift : 0, with sums of its rows' hashed ids.
REFERENCE = """\
import numpy as np

def reference(x, bias, mask, ids, shift, scale):
    z = (x if bias is None else x + bias) * scale + np.arange(x.shape[1]) % 4 + shift
    return np.where(mask, z, 0), ids * np.uint32(2654435761), ~mask
"""
ARGUMENTS = [
    {"name": "x", "shape": ["m", "n"]},
    {"name": "bias", "shape": ["n"], "optional": True},
    {"name": "mask", "dtype": "bool", "shape": ["m", "n"]},
    {"name": "ids", "dtype": "uint32", "shape": ["m"]},
    {"name": "y", "shape": ["m", "n"], "role": "out"},
    {"name": "hashes", "dtype": "uint32", "shape": ["m"], "role": "out"},
    {"name": "inverse", "dtype": "bool", "shape": ["m", "n"], "role": "out"},
    "m",
    "n",
    "shift",
    {"name": "scale", "dtype": "fp64", "value": "1 / sqrt(n)"},
    "bias is not None",
    "num_sms",
]
PARAMETERS = """const T* x, const T* bias, const bool* mask, const unsigned* ids, T* y,
    unsigned* hashes, bool* inverse, long m, long n, int shift, double scale, bool has_bias,
    int workers"""
ROW = """{
      hashes[row] = hash(ids[row]);
      for (long i = 0, at = row * n; i < n; ++i, ++at) {
        const double sum = (double)x[at] + (has_bias ? (double)bias[i] : 0);
        y[at] = mask[at] ? sum * scale + table[i % 4] + shift : 0;
        inverse[at] = !mask[at];
      }
    }"""
ON_THE_CPU = f"""\
#include <stdbool.h>
extern float table[4];
unsigned hash(unsigned);
static int private_name(void) {{ return 0; }}
void blend({PARAMETERS}) {{
  for (int worker = private_name(); worker < workers; ++worker)
    for (long row = worker; row < m; row += workers) {ROW}
}}
"""
CPU_HELPERS = """\
float table[4];
static int private_name(void) { return 1; }
unsigned hash(unsigned x) { return x * 2654435761u * private_name(); }
int fill_table(void) {
  for (int i = 0; i < 4; ++i) table[i] += i;
  return 0;
}
"""
ON_A_GPU = f"""\
__constant__ float table[4];
__device__ unsigned hash(unsigned);
template <class T>
__global__ void blend({PARAMETERS}) {{
#if __CUDA_ARCH__ >= 900
  unsigned blocks;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  if (blocks != 2) return;
#endif
  for (long row = blockIdx.x * 64 + threadIdx.x; row < m; row += 2 * workers * 64) {ROW}
}}
auto fill_table() {{
  const float values[] = {{0, 1, 2, 3}};
#ifdef __HIP__
  return hipMemcpyToSymbol(table, values, sizeof values);
#else
  return cudaMemcpyToSymbol(table, values, sizeof values);
#endif
}}
"""
GPU_HELPERS = "__device__ unsigned hash(unsigned x) { return x * 2654435761u; }\n"


def write_blend(folder, language, **keys):
    """Write a sweep whose entry is in the second of two sources, which lie in different folders."""
    is_gpu = language in ("cu", "hip")
    sources = [f"more/helpers.{language}", f"src/blend.{language}"]
    texts = (GPU_HELPERS, ON_A_GPU) if is_gpu else (CPU_HELPERS, ON_THE_CPU)
    for name, text in zip(sources, texts, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    (folder / "k.py").write_text(REFERENCE)
    block = {"source": sources, "entry": "blend", "setup": "fill_table", "reference": "k.py"}
    block |= {"sizes": ["m", "shift", "n"], "arguments": ARGUMENTS}
    parameters = {"T": {"fp32": "float", "fp64": "double"}}
    if is_gpu:
        block |= {"entry": "blend<dtype>", "grid": ["2 * num_sms"], "block": [64]}
        block["cluster"], parameters = [2 if language == "cu" else 1], {}
    sweep = {"kernel": block, "dtype": ["fp32", "fp64"], "parameters": parameters}
    sweep["problems"] = [{"m": 8, "n": 16, "shift": 3}]
    (folder / "s.json").write_text(json.dumps(sweep | keys))


class Block(Workbench):
    """Builds a sweep of these files, whose kernel block has these keys."""

    def __init__(self, folder, files, kernel, arch="cpu", **keys):
        super().__init__(folder, arch)
        for name, text in {"k.py": "def reference(x):\n    return x", **files}.items():
            self.write(name, text)
        block = {"source": list(files), "entry": "f", "reference": "k.py"} | kernel
        self.write("s.json", json.dumps({"kernel": block, "problems": [{"n": 8}], **keys}))

    def libraries(self):
        assert self.build() == "compiled"
        self.steps.check_parameters()
        return [gemmery.load(path) for path in self.paths]
