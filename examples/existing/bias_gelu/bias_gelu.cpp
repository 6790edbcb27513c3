// An ordinary PyTorch extension for the cpu: gelu(x + bias), in its tanh form.
#include <torch/extension.h>

#include <cmath>

torch::Tensor bias_gelu(const torch::Tensor& x, const std::optional<torch::Tensor>& bias) {
  TORCH_CHECK(x.dim() == 2 && x.is_contiguous(), "x must be a contiguous matrix");
  torch::Tensor y = torch::empty_like(x);
  const int64_t width = x.size(1);
  AT_DISPATCH_FLOATING_TYPES_AND(at::kBFloat16, x.scalar_type(), "bias_gelu", [&] {
    const scalar_t* const from = x.data_ptr<scalar_t>();
    const scalar_t* const added = bias ? bias->data_ptr<scalar_t>() : nullptr;
    scalar_t* const to = y.data_ptr<scalar_t>();
    at::parallel_for(0, x.size(0), 16, [&](int64_t first, int64_t end) {
      for (int64_t row = first; row < end; ++row)
        for (int64_t i = 0; i < width; ++i) {
          const float z = float(from[row * width + i]) + (added ? float(added[i]) : 0.f);
          to[row * width + i] = z / (1 + std::exp(-1.5957691f * (z + 0.044715f * z * z * z)));
        }
    });
  });
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("bias_gelu", &bias_gelu, py::arg("x"), py::arg("bias") = py::none());
}
