import numpy as np


def reference(x, bias, d, copies):
    return np.repeat((x[:, :d] - x[:, d:]).sum(1) + (0 if bias is None else bias), copies)
