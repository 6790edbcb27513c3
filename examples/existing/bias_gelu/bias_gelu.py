import numpy as np


def reference(x, bias):
    x = x if bias is None else x + bias
    return x / (1 + np.exp(-2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
