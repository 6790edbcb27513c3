import numpy as np


def layer_norm(x, weight, bias, eps):
    mean, rstd = x.mean(axis=1), 1 / np.sqrt(x.var(axis=1) + eps)
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd


def layer_norm_backward(dy, x, weight, mean, rstd):
    normal, inner = (x - mean[:, None]) * rstd[:, None], dy * weight
    along = normal * (inner * normal).mean(axis=1, keepdims=True)
    dx = rstd[:, None] * (inner - inner.mean(axis=1, keepdims=True) - along)
    return dx, (dy * normal).sum(axis=0), dy.sum(axis=0)


def scale_up(y, times):
    return y * times
