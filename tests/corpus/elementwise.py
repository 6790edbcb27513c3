"""Activations, casts and updates."""

import numpy as np

from corpus.cases import kernel, number, out, tensor

VECTORS = [out("y", "n"), tensor("x", "n")]


@kernel(
    """
    typedef float vector __attribute__((vector_size(16)));
    enum { LANES = sizeof(vector) / sizeof(float) };
    void axpy(float* y, const float* x, float a, int n) {
      int i = 0;
      for (; n - i >= LANES; i += LANES) *(vector*)(y + i) += a * *(const vector*)(x + i);
      for (; i < n; ++i) y[i] += a * x[i];
    }
    """,
    [tensor("y", "n", role="inout"), tensor("x", "n"), number("a", 1.0)],
    n=1024,
)
def axpy(y, x, a):
    return a * x + y


axpy.mistake("drops_tail", "for (; i < n; ++i) y[i] += a * x[i];", "", n=7)
axpy.mistake("tail_unscaled", "y[i] += a * x[i]", "y[i] += x[i]", n=7, a=3.0)
axpy.mistake("needs_32_bytes", "vector_size(16)", "vector_size(32)")


@kernel(
    """
    void softplus(float* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) y[i] = fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])));
    }
    """,
    VECTORS,
    n=1024,
)
def softplus(x):
    return np.logaddexp(x, 0)


softplus.mistake(
    "overflows", "fmaxf(x[i], 0) + log1pf(expf(-fabsf(x[i])))", "log1pf(expf(x[i]))", x=100
)


@kernel(
    """
    void gelu(float* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) {
        const float u = 0.7978845608f * (x[i] + 0.044715f * x[i] * x[i] * x[i]);
        y[i] = 0.5f * x[i] * (1 + tanhf(u));
      }
    }
    """,
    VECTORS,
    n=1024,
)
def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


gelu.mistake("tanh_overflows", "tanhf(u)", "(expf(2 * u) - 1) / (expf(2 * u) + 1)", x=12)
gelu.mistake("swapped_digits", "0.044715f", "0.044175f", x=-3)


@kernel(
    """
    static float fast_exp(float x) {
      x = fminf(fmaxf(x, -87), 88);
      const float k = rintf(x * 1.44269504f), r = x - k * 0.693359375f + k * 2.12194440e-4f;
      const float high = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f));
      const uint32_t bits = (uint32_t)((int)k + 127) << 23;
      float power;
      memcpy(&power, &bits, 4);
      return power * (1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * high))));
    }
    void fast_sigmoid(float* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) y[i] = 1 / (1 + fast_exp(-x[i]));
    }
    """,
    VECTORS,
    n=1024,
)
def fast_sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


fast_sigmoid.mistake("unclamped", "x = fminf(fmaxf(x, -87), 88);", "", x=[100, -100])


@kernel(
    """
    void exponential(float* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) y[i] = expf(x[i]);
    }
    """,
    VECTORS,
    n=1024,
)
def exponential(x):
    return np.exp(x)


@kernel(
    """
    void half_product(_Float16* y, const _Float16* a, const _Float16* b, int n) {
      for (int i = 0; i < n; ++i) y[i] = (float)a[i] * (float)b[i];
    }
    """,
    [out("y", "n", dtype="fp16"), tensor("a", "n", dtype="fp16"), tensor("b", "n", dtype="fp16")],
    n=1024,
)
def half_product(a, b):
    return a * b


@kernel(
    """
    void to_bf16(uint16_t* y, const float* x, int n) {
      for (int i = 0; i < n; ++i) {
        uint32_t bits;
        memcpy(&bits, x + i, 4);
        y[i] = isnan(x[i]) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
      }
    }
    """,
    [out("y", "n", dtype="bf16"), tensor("x", "n")],
    n=1024,
)
def to_bf16(x):
    return x


to_bf16.mistake("truncates", "(bits + 0x7fff + (bits >> 16 & 1))", "bits", x=1.007)


@kernel(
    """
    void bias_relu(float* y, const float* x, const float* bias, int relu, int rows, int cols) {
      for (long r = 0; r < rows; ++r)
        for (long c = 0; c < cols; ++c) {
          const float sum = x[r * cols + c] + bias[c];
          y[r * cols + c] = relu ? fmaxf(sum, 0) : sum;
        }
    }
    """,
    [
        out("y", "rows", "cols"),
        tensor("x", "rows", "cols"),
        tensor("bias", "cols"),
        number("relu", 1),
    ],
    rows=8,
    cols=64,
)
def bias_relu(x, bias, relu):
    return np.maximum(x + bias, 0) if relu else x + bias


bias_relu.mistake("ignores_flag", "relu ? fmaxf(sum, 0) : sum", "fmaxf(sum, 0)", relu=0)
bias_relu.mistake("masks_column", "bias[c]", "bias[c & (cols - 1)]", cols=48)


@kernel(
    """
    void sgd(float* w, float* v, const float* g, float rate, float momentum, float decay, int n) {
      for (int i = 0; i < n; ++i) {
        v[i] = momentum * v[i] + g[i] + decay * w[i];
        w[i] -= rate * v[i];
      }
    }
    """,
    [
        *(tensor("w", "n", role="inout"), tensor("v", "n", role="inout"), tensor("g", "n")),
        *(number("rate", 0.1), number("momentum", 0.9), number("decay", 0.0)),
    ],
    n=1024,
)
def sgd(w, v, g, rate, momentum, decay):
    v = momentum * v + g + decay * w
    return w - rate * v, v


sgd.mistake("ignores_decay", " + decay * w[i]", "", decay=0.1)
