"""Sums, maxima, softmax, norms and scans."""

import numpy as np

from corpus.cases import kernel, number, out, tensor

X = tensor("x", "rows", "cols")
TO_COLUMN, TO_MATRIX = [out("y", "rows"), X], [out("y", "rows", "cols"), X]


@kernel(
    """
    void row_sum(float* y, const float* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r) {
        float sum = 0;
        for (long c = 0; c < cols; ++c) sum += x[r * cols + c];
        y[r] = sum;
      }
    }
    """,
    TO_COLUMN,
    rows=8,
    cols=256,
)
def row_sum(x):
    return x.sum(axis=1)


row_sum.mistake("adds_to_output", "y[r] = sum", "y[r] += sum")
row_sum.mistake("sums_in_fp16", "float sum", "_Float16 sum", cols=4096, x=1)


@kernel(
    """
    static float halves(const float* x, int n) {
      return n < 2 ? (n ? x[0] : 0) : halves(x, n / 2) + halves(x + n / 2, n - n / 2);
    }
    void pairwise_sum(float* y, const float* x, int n) { *y = halves(x, n); }
    """,
    [out("y", 1), tensor("x", "n")],
    n=1024,
)
def pairwise_sum(x):
    return x.sum(keepdims=True)


pairwise_sum.mistake("drops_odd_term", "n - n / 2", "n / 2", n=3, x=1)


@kernel(
    """
    static float widen(uint16_t h) {
      const uint32_t bits = (uint32_t)h << 16;
      float x;
      memcpy(&x, &bits, 4);
      return x;
    }
    static uint16_t narrow(float x) {
      uint32_t bits;
      memcpy(&bits, &x, 4);
      return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    void bf16_dot(uint16_t* y, const uint16_t* a, const uint16_t* b, int rows, int cols) {
      for (long r = 0; r < rows; ++r) {
        float sum = 0;
        for (long c = 0; c < cols; ++c) {
          const float term = widen(a[r * cols + c]) * widen(b[c]);
          sum += term;
        }
        y[r] = narrow(sum);
      }
    }
    """,
    [
        out("y", "rows", dtype="bf16"),
        tensor("a", "rows", "cols", dtype="bf16"),
        tensor("b", "cols", dtype="bf16"),
    ],
    rows=8,
    cols=64,
)
def bf16_dot(a, b):
    return a @ b


bf16_dot.mistake("truncates", "(bits + 0x7fff + (bits >> 16 & 1))", "bits", cols=515, a=1, b=1)
bf16_dot.mistake(
    "sums_in_bf16", "sum += term", "sum = widen(narrow(sum + term))", cols=512, a=1, b=1
)


@kernel(
    """
    void split_sum(float* y, const float* x, int n) {
      const int parts = n > 8192 ? 16 : 1, each = (n + parts - 1) / parts;
      *y = 0;
      for (long part = 0; part < parts; ++part) {
        float sum = 0;
        for (long i = part * each; i < (part + 1) * each && i < n; ++i) sum += x[i];
        *y += sum;
      }
    }
    """,
    [out("y", 1), tensor("x", "n")],
    n=1024,
)
def split_sum(x):
    return x.sum(keepdims=True)


split_sum.mistake("drops_remainder", "(n + parts - 1) / parts", "n / parts", n=8207, x=1)


@kernel(
    """
    void row_max(float* y, const float* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r) {
        float top = -INFINITY;
        for (long c = 0; c < cols; ++c) top = fmaxf(top, x[r * cols + c]);
        y[r] = top;
      }
    }
    """,
    TO_COLUMN,
    rows=8,
    cols=256,
)
def row_max(x):
    return x.max(axis=1)


row_max.mistake("from_flt_min", "-INFINITY", "FLT_MIN", x=-1)
row_max.mistake("from_minus_1e9", "-INFINITY", "-1e9f", x=-1e10)


@kernel(
    """
    void argmax(int32_t* y, const float* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r, x += cols) {
        int best = 0;
        for (int c = 1; c < cols; ++c)
          if (x[c] > x[best]) best = c;
        y[r] = best;
      }
    }
    """,
    [out("y", "rows", dtype="int32"), X],
    rows=8,
    cols=256,
)
def argmax(x):
    return x.argmax(axis=1)


argmax.mistake("takes_last_tie", "x[c] > x[best]", "x[c] >= x[best]", x=1)
argmax.mistake("index_in_16_bits", "int best", "uint16_t best", cols=70_000, x=np.arange(70_000))


@kernel(
    """
    void softmax(float* y, const float* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r, x += cols, y += cols) {
        float top = -INFINITY, sum = 0, *powers = y;
        for (int c = 0; c < cols; ++c) top = fmaxf(top, x[c]);
        for (int c = 0; c < cols; ++c) sum += powers[c] = expf(x[c] - top);
        for (int c = 0; c < cols; ++c) y[c] = powers[c] / sum;
      }
    }
    """,
    TO_MATRIX,
    rows=2,
    cols=1000,
)
def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


softmax.mistake("no_maximum", "x[c] - top", "x[c]", x=100)
softmax.mistake("maximum_from_zero", "-INFINITY", "0", x=-200)
softmax.mistake("fixed_buffer", "*powers = y", "powers[16384]", cols=128_256)
softmax.mistake("clobbers_input", "*powers = y", "*powers = (float*)x")


@kernel(
    """
    void online_logsumexp(float* y, const float* x, int rows, int cols) {
      for (long r = 0; r < rows; ++r, x += cols) {
        float top = -INFINITY, sum = 0;
        for (int c = 0; c < cols; ++c) {
          const float next = fmaxf(top, x[c]);
          sum = sum * expf(top - next) + expf(x[c] - next);
          top = next;
        }
        y[r] = top + logf(sum);
      }
    }
    """,
    TO_COLUMN,
    rows=8,
    cols=256,
)
def online_logsumexp(x):
    top = x.max(axis=1)
    return top + np.log(np.exp(x - top[:, None]).sum(axis=1))


online_logsumexp.mistake("no_rescaling", "sum * expf(top - next)", "sum", cols=2, x=[0, 5])


@kernel(
    """
    void layer_norm(float* y, const float* x, const float* w, float epsilon, int rows, int cols) {
      for (long r = 0; r < rows; ++r, x += cols, y += cols) {
        float sum = 0, squares = 0;
        for (int c = 0; c < cols; ++c) sum += x[c];
        const float mean = sum / cols;
        for (int c = 0; c < cols; ++c) squares += (x[c] - mean) * (x[c] - mean);
        const float scale = 1 / sqrtf(squares / cols + epsilon);
        for (int c = 0; c < cols; ++c) y[c] = (x[c] - mean) * scale * w[c];
      }
    }
    """,
    [*TO_MATRIX, tensor("w", "cols"), number("epsilon", 1e-5)],
    rows=8,
    cols=256,
)
def layer_norm(x, w, epsilon):
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + epsilon) * w


layer_norm.mistake(
    "one_pass",
    "(x[c] - mean) * (x[c] - mean);",
    "x[c] * x[c]; squares = fmaxf(squares - sum * mean, 0);",
    x=[2999, 3001],
)
layer_norm.mistake("no_epsilon", " + epsilon", "", x=0)


@kernel(
    """
    void rms_norm(float* y, const float* x, const float* w, float epsilon, int rows, int cols) {
      for (long r = 0; r < rows; ++r, x += cols, y += cols) {
        float squares = 0;
        for (int c = 0; c < cols; ++c) squares += x[c] * x[c];
        const float scale = 1 / sqrtf(squares / cols + epsilon);
        for (int c = 0; c < cols; ++c) y[c] = x[c] * scale * w[c];
      }
    }
    """,
    [*TO_MATRIX, tensor("w", "cols"), number("epsilon", 1e-6)],
    rows=8,
    cols=256,
)
def rms_norm(x, w, epsilon):
    return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + epsilon) * w


rms_norm.mistake("fixed_epsilon", "+ epsilon", "+ 1e-6f", x=1e-3, epsilon=1e-5)


@kernel(
    """
    void blocked_scan(float* y, const float* x, int n) {
      float carry = 0;
      for (long start = 0; start < n; start += 4096) {
        float sum = 0;
        for (long i = start; i < n && i < start + 4096; ++i) y[i] = carry + (sum += x[i]);
        carry += sum;
      }
    }
    """,
    [out("y", "n"), tensor("x", "n")],
    n=1024,
)
def blocked_scan(x):
    return np.cumsum(x)


blocked_scan.mistake("carries_one_block", "carry += sum", "carry = sum", n=9000, x=1)
