import numpy as np


def layer_norm(x, weight, bias, eps):
    mean, rstd = x.mean(axis=1), 1 / np.sqrt(x.var(axis=1) + eps)
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd


def scale_up(y, times):
    return y * times
