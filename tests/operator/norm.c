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
