"""Transposes, gathers, stencils, products and rotary embeddings."""

import numpy as np

from corpus.cases import kernel, number, out, tensor


@kernel(
    """
    void transpose(float* y, const float* x, int rows, int cols) {
      for (long top = 0; top < rows; top += 8)
        for (long c = 0; c < cols; ++c)
          for (long r = top; r < top + 8 && r < rows; ++r) y[c * rows + r] = x[r * cols + c];
    }
    """,
    [out("y", "cols", "rows"), tensor("x", "rows", "cols")],
    rows=32,
    cols=32,
)
def transpose(x):
    return x.T


transpose.mistake("only_square", "x[r * cols + c]", "x[r * rows + c]", rows=2, cols=3)


@kernel(
    """
    void embedding(float* y, const float* table, const int32_t* ids, int n, int words, int width) {
      for (long i = 0; i < n; ++i) {
        const long word = ids[i];
        memcpy(y + i * width, table + word * width, width * sizeof(float));
      }
    }
    """,
    [
        *(out("y", "n", "width"), tensor("table", "words", "width")),
        tensor("ids", "n", dtype="int32", fill={"below": "words"}),
    ],
    n=16,
    words=100,
    width=8,
)
def embedding(table, ids):
    return table[ids]


embedding.mistake("id_in_16_bits", "long word", "uint16_t word", words=70_000, ids=69_999)


@kernel(
    """
    void scatter_add(float* y, const float* x, const int32_t* ids, int n, int bins) {
      memset(y, 0, bins * sizeof(float));
      for (int i = 0; i < n; ++i) y[ids[i]] += x[i];
    }
    """,
    [out("y", "bins"), tensor("x", "n"), tensor("ids", "n", dtype="int32", fill={"below": "bins"})],
    n=256,
    bins=32,
)
def scatter_add(x, ids, bins):
    return np.bincount(ids, x, bins)


scatter_add.mistake("clears_a_quarter", "bins * sizeof(float)", "bins")


@kernel(
    """
    void resize(float* y, const float* x, int n, int m) {
      for (int i = 0; i < m; ++i) y[i] = x[(int64_t)i * n / m];
    }
    """,
    [out("y", "m"), tensor("x", "n")],
    n=100,
    m=256,
)
def resize(x, n, m):
    return x[np.arange(m) * n // m]


resize.mistake("index_overflows", "(int64_t)i", "i", n=50_000, m=50_000)


@kernel(
    """
    void laplacian(float* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) {
        const float left = i > 0 ? x[i - 1] : 0, right = i + 1 < n ? x[i + 1] : 0;
        y[i] = left - 2 * x[i] + right;
      }
    }
    """,
    [out("y", "n"), tensor("x", "n")],
    n=1024,
)
def laplacian(x):
    return np.diff(np.pad(x, 1), 2)


laplacian.mistake("reads_past_end", "i + 1 < n", "i < n")


@kernel(
    """
    void matmul(float* c, const float* a, const float* b, float beta, int m, int n, int k) {
      for (long i = 0; i < m; ++i)
        for (long j = 0; j < n; ++j) {
          float sum = 0;
          for (long p = 0; p < k; ++p) sum += a[i * k + p] * b[p * n + j];
          c[i * n + j] = sum + beta * c[i * n + j];
        }
    }
    """,
    [
        *(tensor("c", "m", "n", role="inout"), tensor("a", "m", "k"), tensor("b", "k", "n")),
        number("beta", 0.0),
    ],
    m=16,
    n=16,
    k=16,
)
def matmul(c, a, b, beta):
    return a @ b + beta * c


matmul.mistake("stride_of_a", "a[i * k + p]", "a[i * m + p]", m=2)
matmul.mistake("beta_as_flag", "beta * c[i * n + j]", "(beta ? c[i * n + j] : 0)", beta=0.5)


@kernel(
    """
    void rope(float* y, const float* x, int start, int tokens, int pairs) {
      for (long t = 0; t < tokens; ++t)
        for (long p = 0; p < pairs; ++p, x += 2, y += 2) {
          const double angle = (start + t) * pow(10000, -(double)p / pairs);
          const float cosine = cos(angle), sine = sin(angle);
          y[0] = x[0] * cosine - x[1] * sine;
          y[1] = x[0] * sine + x[1] * cosine;
        }
    }
    """,
    [out("y", "tokens", "pairs", 2), tensor("x", "tokens", "pairs", 2), number("start", 0)],
    tokens=8,
    pairs=16,
)
def rope(x, start, tokens, pairs):
    angles = np.outer(start + np.arange(tokens), 10000.0 ** (-np.arange(pairs) / pairs))
    turned = (x[..., 0] + 1j * x[..., 1]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], axis=-1)


rope.mistake("ignores_start", "(start + t)", "t", start=5)
rope.mistake("position_in_fp16", "(start + t)", "(double)(_Float16)(start + t)", start=4097)
