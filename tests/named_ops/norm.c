// A layer norm that keeps each row's mean and scale, its backward, and an update in place.
#include <math.h>

void layer_norm(float* y, const float* x, const float* weight, const float* bias, float* mean,
                float* rstd, long rows, long width, float eps) {
  for (long r = 0; r < rows; ++r, x += width, y += width) {
    double sum = 0, squares = 0;
    for (long i = 0; i < width; ++i) sum += x[i];
    const double centre = sum / width;
    for (long i = 0; i < width; ++i) squares += (x[i] - centre) * (x[i] - centre);
    const double scale = 1 / sqrt(squares / width + eps);
    for (long i = 0; i < width; ++i) y[i] = (x[i] - centre) * scale * weight[i] + bias[i];
    mean[r] = centre, rstd[r] = scale;
  }
}

// BUG 1 forgets that the scale depends on x.
void layer_norm_backward(const float* dy, const float* x, const float* weight, const float* mean,
                         const float* rstd, float* dx, float* dweight, float* dbias, long rows,
                         long width) {
  for (long i = 0; i < width; ++i) {
    double of_weight = 0, of_bias = 0;
    for (long r = 0; r < rows; ++r) {
      of_weight += (double)dy[r * width + i] * (x[r * width + i] - mean[r]) * rstd[r];
      of_bias += dy[r * width + i];
    }
    dweight[i] = of_weight, dbias[i] = of_bias;
  }
  for (long r = 0; r < rows; ++r, x += width, dy += width, dx += width) {
    double sum = 0, along = 0;
    for (long i = 0; i < width; ++i) {
      sum += (double)dy[i] * weight[i];
      along += (double)dy[i] * weight[i] * (x[i] - mean[r]) * rstd[r];
    }
#if BUG == 1
    along = 0;
#endif
    for (long i = 0; i < width; ++i)
      dx[i] = rstd[r] *
              ((double)dy[i] * weight[i] - (sum + along * (x[i] - mean[r]) * rstd[r]) / width);
  }
}

void scale_up(float* y, long n, long times) {
  for (long i = 0; i < n; ++i) y[i] *= times;
}
