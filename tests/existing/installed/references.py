"""References for Triton kernels from liger-kernel and fla-core."""

import numpy as np


def rms_norm(x, w, eps, offset):
    rstd = 1 / np.sqrt((x * x).mean(axis=1) + eps)
    return x * rstd[:, None] * (offset + w), rstd


def layer_norm(x, w, b, eps):
    mean, rstd = x.mean(axis=1), 1 / np.sqrt(x.var(axis=1) + eps)
    return (x - mean[:, None]) * rstd[:, None] * w + b, mean, rstd


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def swiglu(a, b, gate):
    return a * gate * (1 + np.tanh(a * gate / 2)) / 2 * b


def l2_norm(x, eps):
    rstd = 1 / np.sqrt((x * x).sum(axis=1) + eps)
    return x * rstd[:, None], rstd


def attention(q, key, v, scale):
    scores = q.transpose(0, 2, 1, 3) @ key.transpose(0, 2, 3, 1) * scale
    scores = np.where(np.tri(q.shape[1], dtype=bool), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1) / np.log(2)
    return (softmax(scores) @ v.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3), lse.transpose(0, 2, 1)
