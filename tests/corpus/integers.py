"""Quantisers, and arithmetic on whole numbers."""

import numpy as np

from corpus.cases import kernel, number, out, tensor


@kernel(
    """
    void quantise(int8_t* q, const float* x, float scale, int n) {
      for (int i = 0; i < n; ++i) {
        const double code = rint((double)x[i] * scale);
        q[i] = (int)fmin(fmax(code, -128), 127);
      }
    }
    """,
    [out("q", "n", dtype="int8"), tensor("x", "n"), number("scale", 16.0)],
    n=1024,
)
def quantise(x, scale):
    return np.clip(np.rint(x * scale), -128, 127)


quantise.mistake("truncates", "rint(", "trunc(", x=0.05)
quantise.mistake("wraps", "fmin(fmax(code, -128), 127)", "code", x=10)
quantise.mistake("ties_away", "rint(", "round(", x=2.5 / 16)


@kernel(
    """
    void dequantise(float* y, const int8_t* q, const float* scales, int zero, int rows, int cols) {
      for (long r = 0; r < rows; ++r)
        for (long c = 0; c < cols; ++c) {
          const long centred = (long)q[r * cols + c] - zero;
          y[r * cols + c] = centred * scales[r];
        }
    }
    """,
    [
        *(out("y", "rows", "cols"), tensor("q", "rows", "cols", dtype="int8")),
        *(tensor("scales", "rows"), number("zero", 0)),
    ],
    rows=8,
    cols=64,
)
def dequantise(q, scales, zero):
    return (q.astype(np.int64) - zero) * scales[:, None]


dequantise.mistake("unsigned", "(long)q[", "(long)(uint8_t)q[", q=-1)
dequantise.mistake("adds_zero_point", "- zero", "+ zero", zero=3)
dequantise.mistake(
    "subtracts_in_int8", "const long centred", "const int8_t centred", q=-128, zero=3
)


@kernel(
    """
    void unpack_int4(int8_t* y, const uint8_t* packed, int n) {
      for (long i = 0; i < n; ++i) {
        y[2 * i] = ((packed[i] & 15) ^ 8) - 8;
        y[2 * i + 1] = (int8_t)packed[i] >> 4;
      }
    }
    """,
    [out("y", "n", 2, dtype="int8"), tensor("packed", "n", dtype="uint8")],
    n=512,
)
def unpack_int4(packed):
    nibbles = np.stack([packed % 16, packed // 16], axis=1).astype(np.int64)
    return np.where(nibbles < 8, nibbles, nibbles - 16)


unpack_int4.mistake("loses_sign", "(int8_t)packed[i] >> 4", "packed[i] >> 4", packed=0xF0)


@kernel(
    """
    void int8_matvec(int32_t* y, const int8_t* w, const int8_t* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r) {
        uint32_t sum = 0;
        for (long c = 0; c < cols; ++c) sum += w[r * cols + c] * x[c];
        y[r] = sum;
      }
    }
    """,
    [
        out("y", "rows", dtype="int32"),
        tensor("w", "rows", "cols", dtype="int8"),
        tensor("x", "cols", dtype="int8"),
    ],
    rows=8,
    cols=64,
)
def int8_matvec(w, x):
    return w.astype(np.int64) @ x.astype(np.int64)


int8_matvec.mistake("sums_in_int16", "uint32_t sum", "int16_t sum", w=100, x=100)


@kernel(
    """
    void midpoint(int32_t* y, const int32_t* a, const int32_t* b, int n) {
      for (int i = 0; i < n; ++i) y[i] = ((int64_t)a[i] + b[i]) >> 1;
    }
    """,
    [
        out("y", "n", dtype="int32"),
        tensor("a", "n", dtype="int32"),
        tensor("b", "n", dtype="int32"),
    ],
    n=1024,
)
def midpoint(a, b):
    return (a.astype(np.int64) + b) // 2


midpoint.mistake("overflows", "(int64_t)a[i]", "a[i]", a=2**30, b=2**30)
midpoint.mistake("rounds_to_zero", ">> 1", "/ 2", a=-1, b=-2)


@kernel(
    """
    void mix_bits(int32_t* y, const int32_t* x, int n) {
      for (int i = 0; i < n; ++i) {
        const uint32_t h = x[i];
        y[i] = (h ^ h >> 16) * 0x45d9f3bu;
      }
    }
    """,
    [out("y", "n", dtype="int32"), tensor("x", "n", dtype="int32")],
    n=1024,
)
def mix_bits(x):
    h = x.astype(np.uint32)
    return ((h ^ h >> 16) * np.uint32(0x45D9F3B)).astype(np.int32)


mix_bits.mistake("signed_shift", "const uint32_t h", "const int32_t h", x=-5)


@kernel(
    """
    void offsets(int32_t* y, const int32_t* x, int n) {
      uint32_t sum = 0;
      for (int i = 0; i < n; ++i) y[i] = sum += x[i];
    }
    """,
    [out("y", "n", dtype="int32"), tensor("x", "n", dtype="int32")],
    n=1024,
)
def offsets(x):
    return np.cumsum(x, dtype=np.int64)


offsets.mistake("sums_in_float", "uint32_t sum", "float sum", n=3, x=[2**24, 1, 1])


@kernel(
    """
    void histogram(int32_t* counts, const uint8_t* x, int n) {
      uint32_t bins[256] = {0};
      for (int i = 0; i < n; ++i) ++bins[x[i]];
      for (int bin = 0; bin < 256; ++bin) counts[bin] = bins[bin];
    }
    """,
    [out("counts", 256, dtype="int32"), tensor("x", "n", dtype="uint8")],
    n=1024,
)
def histogram(x):
    return np.bincount(x, minlength=256)


histogram.mistake("keeps_counts", "uint32_t bins", "static uint32_t bins")
histogram.mistake("counts_in_16_bits", "uint32_t bins", "uint16_t bins", n=70_000, x=0)
histogram.mistake("skips_last_bin", "bin < 256", "bin < 255")
