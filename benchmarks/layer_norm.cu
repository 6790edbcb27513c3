// A plain layer norm with one warp for each row, for benchmarks/host_time.py.
__device__ inline float warp_sum(float value) {
  for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
  return value;
}

__global__ void layer_norm(float* y, const float* x, const float* weight, const float* bias,
                           float* mean, float* rstd, long width, float eps) {
  x += blockIdx.x * width, y += blockIdx.x * width;
  float sum = 0, squares = 0;
  for (long i = threadIdx.x; i < width; i += 32) sum += x[i];
  const float centre = warp_sum(sum) / width;
  for (long i = threadIdx.x; i < width; i += 32) squares += (x[i] - centre) * (x[i] - centre);
  const float scale = rsqrtf(warp_sum(squares) / width + eps);
  for (long i = threadIdx.x; i < width; i += 32)
    y[i] = (x[i] - centre) * scale * weight[i] + bias[i];
  if (threadIdx.x == 0) mean[blockIdx.x] = centre, rstd[blockIdx.x] = scale;
}
