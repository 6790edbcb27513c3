// Keeps an extension's work on the call's stream, whether it asks PyTorch for the current stream or
// uses the default one. The build links it with --wrap for each function at the end of this file.
#pragma once

#include "common/existing/capture.hpp"
#include "common/existing/pytorch/tensors.hpp"

// PyTorch's header declares these only under a macro that differs between CUDA and ROCm.
extern "C" {
AOTI_TORCH_EXPORT AOTITorchError
aoti_torch_create_cuda_stream_guard(void*, int32_t, struct CUDAStreamGuardOpaque**);
AOTI_TORCH_EXPORT AOTITorchError aoti_torch_delete_cuda_stream_guard(struct CUDAStreamGuardOpaque*);
}

namespace gemmery::existing {

inline thread_local gpu::Stream calls_stream = nullptr;

class OnStream {
 public:
  explicit OnStream(void* stream) {
    int device;
    check_pytorch(GEMMERY_RUNTIME(GetDevice)(&device), "there is no current device");
    check_pytorch(aoti_torch_create_cuda_stream_guard(stream, device, &guard_),
                  "PyTorch cannot use the call's stream");
    calls_stream = static_cast<gpu::Stream>(stream);
  }
  OnStream(const OnStream&) = delete;
  ~OnStream() {
    calls_stream = nullptr;
    aoti_torch_delete_cuda_stream_guard(guard_);
  }

 private:
  CUDAStreamGuardOpaque* guard_;
  RelaxedCapture relaxed_;  // PyTorch may need more memory while a graph is being captured.
};

inline gpu::Stream or_the_calls(gpu::Stream stream) { return stream ? stream : calls_stream; }

// A graph cannot hold a wait by the host, and its nodes keep their order without one.
inline bool is_call_captured() {
  auto status = GEMMERY_RUNTIME(StreamCaptureStatusNone);
  if (calls_stream) (void)GEMMERY_RUNTIME(StreamIsCapturing)(calls_stream, &status);
  return status != GEMMERY_RUNTIME(StreamCaptureStatusNone);
}

#ifdef __HIP__
#define GEMMERY_WRAP(name) __wrap_hip##name
#define GEMMERY_REAL(name) __real_hip##name
#define GEMMERY_PUSH(prefix) prefix##hipPushCallConfiguration
#else
#define GEMMERY_WRAP(name) __wrap_cuda##name
#define GEMMERY_REAL(name) __real_cuda##name
#define GEMMERY_PUSH(prefix) prefix##cudaPushCallConfiguration
#endif

extern "C" {

using GpuError = GEMMERY_RUNTIME(Error_t);
unsigned GEMMERY_PUSH(__real___)(dim3, dim3, size_t, gpu::Stream);
GpuError GEMMERY_REAL(MemsetAsync)(void*, int, size_t, gpu::Stream);
GpuError GEMMERY_REAL(MemcpyAsync)(void*, const void*, size_t, GEMMERY_RUNTIME(MemcpyKind),
                                   gpu::Stream);
GpuError GEMMERY_REAL(StreamSynchronize)(gpu::Stream);
GpuError GEMMERY_REAL(DeviceSynchronize)();

// The compiler turns <<<grid, block>>> into a call of this.
unsigned GEMMERY_PUSH(__wrap___)(dim3 grid, dim3 block, size_t shared_bytes, gpu::Stream stream) {
  return GEMMERY_PUSH(__real___)(grid, block, shared_bytes, or_the_calls(stream));
}

GpuError GEMMERY_WRAP(MemsetAsync)(void* data, int value, size_t bytes, gpu::Stream stream) {
  return GEMMERY_REAL(MemsetAsync)(data, value, bytes, or_the_calls(stream));
}

GpuError GEMMERY_WRAP(Memset)(void* data, int value, size_t bytes) {
  return GEMMERY_REAL(MemsetAsync)(data, value, bytes, calls_stream);
}

GpuError GEMMERY_WRAP(MemcpyAsync)(void* to, const void* from, size_t bytes,
                                   GEMMERY_RUNTIME(MemcpyKind) kind, gpu::Stream stream) {
  return GEMMERY_REAL(MemcpyAsync)(to, from, bytes, kind, or_the_calls(stream));
}

GpuError GEMMERY_WRAP(StreamSynchronize)(gpu::Stream stream) {
  return is_call_captured() ? GpuError() : GEMMERY_REAL(StreamSynchronize)(or_the_calls(stream));
}

GpuError GEMMERY_WRAP(DeviceSynchronize)() {
  return is_call_captured() ? GpuError() : GEMMERY_REAL(DeviceSynchronize)();
}

}  // extern "C"

}  // namespace gemmery::existing
