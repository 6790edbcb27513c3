def reference(y, x, a, shift):
    return a * x + y + shift
