// HIP for the host: a kernel's lanes are fibers, and MFMA is software. It says nothing about speed.
#pragma once

#include <hip/hip_version.h>
#include <stddef.h>
#include <stdint.h>

#include <utility>

#define __global__
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("lds")))

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

typedef void* hipStream_t;
typedef double* hipEvent_t;
enum hipError_t {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorInvalidConfiguration = 9,
  hipErrorLaunchOutOfResources = 701
};
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone, hipStreamCaptureStatusActive };
constexpr unsigned hipEventDisableTiming = 2;
enum hipMemcpyKind { hipMemcpyDeviceToDevice = 3, hipMemcpyDefault = 4 };
enum hipDeviceAttribute_t {
  hipDeviceAttributeMultiprocessorCount,
  hipDeviceAttributeCooperativeLaunch,
  hipDeviceAttributeWallClockRate,
  hipDeviceAttributeMaxSharedMemoryPerBlock
};
struct hipFuncAttributes {
  int maxThreadsPerBlock, numRegs;
  size_t sharedSizeBytes;
};
struct hipDeviceProp_t {
  char gcnArchName[256];
};

#pragma GCC visibility push(default)
extern "C" {
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

void model_launch(dim3 grid, dim3 block, void (*lane)(const void*), const void* closure,
                  size_t bytes, char* lds, char* lds_end);
void model_block_barrier();
void model_wave_barrier();
void model_sleep();
uint64_t model_clock();
// `type` is a gemmery_dtype. Each operand holds `count` elements.
void model_mfma(int side, int type, int count, const void* a, const void* b, float* sums);

hipError_t hipGetDevice(int*);
hipError_t hipGetLastError();
const char* hipGetErrorString(hipError_t);
const char* hipGetErrorName(hipError_t);
hipError_t hipGetDeviceProperties(hipDeviceProp_t*, int);
hipError_t hipDeviceGetAttribute(int*, hipDeviceAttribute_t, int);
hipError_t hipOccupancyMaxActiveBlocksPerMultiprocessor(int*, const void*, int, size_t);
hipError_t hipMalloc(void**, size_t);
hipError_t hipFree(void*);
hipError_t hipMemcpy2D(void*, size_t, const void*, size_t, size_t, size_t, hipMemcpyKind);
hipError_t hipMemcpyToSymbolAsync(const void*, const void*, size_t, size_t, hipMemcpyKind,
                                  hipStream_t);
hipError_t hipStreamGetCaptureInfo(hipStream_t, hipStreamCaptureStatus*, unsigned long long*);
hipError_t hipEventCreate(hipEvent_t*);
hipError_t hipEventDestroy(hipEvent_t);
hipError_t hipEventRecord(hipEvent_t, hipStream_t);
hipError_t hipEventSynchronize(hipEvent_t);
hipError_t hipEventElapsedTime(float*, hipEvent_t, hipEvent_t);
}
#pragma GCC visibility pop

extern "C" __attribute__((weak, visibility("hidden"))) char __start_lds[], __stop_lds[];

template <class Kernel, class... Arguments>
void hipLaunchKernelGGL(Kernel kernel, dim3 grid, dim3 block, size_t, hipStream_t,
                        Arguments... arguments) {
  const auto lane = [=] { kernel(arguments...); };
  model_launch(
      grid, block, [](const void* closure) { (*static_cast<decltype(&lane)>(closure))(); }, &lane,
      sizeof lane, __start_lds, __stop_lds);
}

template <class... Parameters, size_t... kIndices>
void model_launch_with(void (*kernel)(Parameters...), dim3 grid, dim3 block, void** arguments,
                       hipStream_t stream, std::index_sequence<kIndices...>) {
  hipLaunchKernelGGL(kernel, grid, block, 0, stream,
                     *static_cast<Parameters*>(arguments[kIndices])...);
}

template <class... Parameters>
hipError_t model_launch_typed(void (*kernel)(Parameters...), dim3 grid, dim3 block,
                              void** arguments, size_t, hipStream_t stream) {
  model_launch_with(kernel, grid, block, arguments, stream,
                    std::index_sequence_for<Parameters...>());
  return hipSuccess;
}

// The model needs the kernel's type, so this takes the cast off `(const void*)kernel`.
#define MODEL_DROP_CAST(type)
#define hipLaunchKernel(cast_kernel, ...) \
  model_launch_typed(MODEL_DROP_CAST cast_kernel, __VA_ARGS__)

template <class Kernel>
hipError_t hipLaunchCooperativeKernel(Kernel, dim3, dim3, void**, unsigned, hipStream_t) {
  return hipErrorInvalidValue;  // blocks run one after another
}

inline hipError_t hipFuncGetAttributes(hipFuncAttributes* attributes, const void*) {
  return *attributes = {1024, 0, size_t(__stop_lds - __start_lds)}, hipSuccess;
}

// The model has one queue, so its work is always in order.
inline hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t, unsigned) { return hipSuccess; }
inline hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  return hipEventCreate(event);
}

inline unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  return __sync_val_compare_and_swap(at, expected, value);
}
inline void __syncthreads() { model_block_barrier(); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline void atomicAdd(unsigned long long* to, unsigned long long value) { *to += value; }
inline void atomicMax(unsigned long long* to, unsigned long long value) {
  *to = value > *to ? value : *to;
}

template <int kSide, int kType, int kElementBytes, class Operand, class Sums>
Sums model_instruction(Operand a, Operand b, Sums sums, int, int, int) {
  static_assert(sizeof sums == kSide * kSide / 64 * sizeof(float));
  model_mfma(kSide, kType, sizeof a / kElementBytes, &a, &b, reinterpret_cast<float*>(&sums));
  return sums;
}

// Each byte of `choice` picks one of the eight bytes of `high` and `low`.
inline uint32_t model_permute(uint32_t high, uint32_t low, uint32_t choice) {
  uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8)
    result |= ((uint64_t(high) << 32 | low) >> (choice >> shift & 7) * 8 & 0xff) << shift;
  return result;
}

#ifdef __gfx942__
#define MODEL_E4M3 6
#else
#define MODEL_E4M3 4
#endif
#define __builtin_amdgcn_mfma_f32_32x32x8f16 model_instruction<32, 1, 2>
#define __builtin_amdgcn_mfma_f32_16x16x16f16 model_instruction<16, 1, 2>
#define __builtin_amdgcn_mfma_f32_32x32x8bf16_1k model_instruction<32, 2, 2>
#define __builtin_amdgcn_mfma_f32_16x16x16bf16_1k model_instruction<16, 2, 2>
#define __builtin_amdgcn_mfma_f32_32x32x16_f16 model_instruction<32, 1, 2>
#define __builtin_amdgcn_mfma_f32_16x16x32_f16 model_instruction<16, 1, 2>
#define __builtin_amdgcn_mfma_f32_32x32x16_bf16 model_instruction<32, 2, 2>
#define __builtin_amdgcn_mfma_f32_16x16x32_bf16 model_instruction<16, 2, 2>
#define __builtin_amdgcn_mfma_f32_32x32x16_fp8_fp8 model_instruction<32, MODEL_E4M3, 1>
#define __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8 model_instruction<16, MODEL_E4M3, 1>
#define __builtin_amdgcn_mfma_f32_32x32x16_bf8_bf8 model_instruction<32, MODEL_E4M3 + 1, 1>
#define __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8 model_instruction<16, MODEL_E4M3 + 1, 1>
#define __builtin_amdgcn_perm model_permute
#define __builtin_amdgcn_wave_barrier() model_wave_barrier()
#define __builtin_amdgcn_s_sleep(cycles) model_sleep()
#define __builtin_amdgcn_s_memrealtime() model_clock()
#define __builtin_amdgcn_cosf(turns) __builtin_cosf(6.2831853f * (turns))
#define __builtin_amdgcn_fence(...)
#define __builtin_amdgcn_s_setprio(...)
#define __builtin_amdgcn_sched_barrier(...)
