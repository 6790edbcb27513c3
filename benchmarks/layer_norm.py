"""The reference for layer_norm.yaml."""

# mypy: ignore-errors
import numpy as np


def reference(x, weight, bias, eps):
    mean, rstd = x.mean(axis=1), 1 / np.sqrt(x.var(axis=1) + eps)
    return (x - mean[:, None]) * rstd[:, None] * weight + bias, mean, rstd
