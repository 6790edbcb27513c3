// An ordinary PyTorch extension for NVIDIA GPUs: gelu(x + bias), in its tanh form.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

#ifndef THREADS
#define THREADS 256
#endif

template <class T>
__global__ void bias_gelu_row(T* y, const T* x, const T* bias, int64_t width) {
  const int64_t start = blockIdx.x * width;
  for (int64_t i = threadIdx.x; i < width; i += THREADS) {
    const float z = float(x[start + i]) + (bias ? float(bias[i]) : 0.f);
    y[start + i] = z / (1 + expf(-1.5957691f * (z + 0.044715f * z * z * z)));
  }
}

torch::Tensor bias_gelu(const torch::Tensor& x, const std::optional<torch::Tensor>& bias) {
  TORCH_CHECK(x.dim() == 2 && x.is_contiguous(), "x must be a contiguous matrix");
  torch::Tensor y = torch::empty_like(x);
  if (y.numel() == 0) return y;
  AT_DISPATCH_FLOATING_TYPES_AND(at::kBFloat16, x.scalar_type(), "bias_gelu", [&] {
    bias_gelu_row<<<x.size(0), THREADS, 0, at::cuda::getCurrentCUDAStream()>>>(
        y.data_ptr<scalar_t>(), x.data_ptr<scalar_t>(), bias ? bias->data_ptr<scalar_t>() : nullptr,
        x.size(1));
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("bias_gelu", &bias_gelu, py::arg("x"), py::arg("bias") = py::none());
}
