// Sums each row's first half less its second, adds an optional bias, and repeats the result.
void pool(float* y, const float* x, const float* bias, long m, long d, long copies) {
  for (long i = 0; i < m; ++i, x += 2 * d) {
    float sum = bias ? bias[i] : 0;
    for (long j = 0; j < d; ++j) sum += x[j] - x[d + j];
    for (long copy = 0; copy < copies; ++copy) *y++ = sum;
  }
}

void pool_backward(float* dx, const float* dy, float* dbias, long m, long d, long copies) {
  for (long i = 0; i < m; ++i, dx += 2 * d) {
    float sum = 0;
    for (long copy = 0; copy < copies; ++copy) sum += *dy++;
    dbias[i] += sum;
    for (long j = 0; j < d; ++j) dx[j] = sum, dx[d + j] = -sum;
  }
}
