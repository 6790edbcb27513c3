void axpy(float* y, const float* x, float a, int shift, int n) {
  for (int i = 0; i < n; ++i) y[i] = (double)a * x[i] + y[i] + shift;
}
