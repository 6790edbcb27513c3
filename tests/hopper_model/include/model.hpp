// CUDA for the host, which the stand-in compiler includes first. It says nothing about speed.
#pragma once

#include <cuda_runtime_api.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <initializer_list>
#include <utility>

#pragma GCC visibility push(default)
extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace model {

struct Operand {
  template <class T>
  explicit Operand(const T& value) : address(const_cast<T*>(&value)), bytes(sizeof value) {}

  void* address;
  size_t bytes;
};

struct Instruction;
const Instruction* decode(const char* ptx);
void run(const Instruction&, std::initializer_list<Operand>);

char* shared();
uint32_t shared_address(const void*);
char* in_shared(uint32_t address, size_t bytes);
uint32_t shuffle(uint32_t value, int lane);
uint32_t ballot(bool);
void sync_block();

using Caller = void (*)(const void* kernel, void** arguments);
const void* register_kernel(const void* kernel, Caller);

}  // namespace model
#pragma GCC visibility pop

#ifndef MODEL_RUNTIME

namespace model {

template <class... Parameters, size_t... kIndices>
void call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<kIndices...>) {
  kernel(*static_cast<Parameters*>(arguments[kIndices])...);
}

template <class... Parameters>
const void* registered(void (*kernel)(Parameters...)) {
  return register_kernel((const void*)kernel, [](const void* untyped, void** arguments) {
    call(decltype(kernel)(untyped), arguments, std::index_sequence_for<Parameters...>());
  });
}

}  // namespace model

#define __CUDACC__
#define __CUDA_ARCH__ 900
#undef __shared__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __forceinline__
#define __forceinline__ inline

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return __builtin_bit_cast(T, model::shuffle(__builtin_bit_cast(uint32_t, value), lane));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ bits);
}

template <class T, class U>
T atomicAdd(T* to, U value) {
  return std::exchange(*to, *to + value);
}

template <class T>
T atomicExch(T* to, T value) {
  return std::exchange(*to, value);
}

inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
  for (int bit = 1; bit < 32; bit *= 2) value += __shfl_xor_sync(mask, value, bit);
  return value;
}

inline unsigned __ballot_sync(unsigned, bool value) { return model::ballot(value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline void __syncthreads() { model::sync_block(); }
inline void __syncwarp() { model::ballot(true); }
inline bool __all_sync(unsigned, bool value) { return model::ballot(value) == ~0u; }
inline bool __any_sync(unsigned, bool value) { return model::ballot(value); }
inline size_t __cvta_generic_to_shared(const void* at) { return model::shared_address(at); }
inline void* __cvta_shared_to_generic(size_t address) { return model::in_shared(address, 0); }
inline float4 __ldcg(const float4* from) { return *from; }
inline void __stcg(float4* to, float4 value) { *to = value; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
#define __float_as_int(value) __builtin_bit_cast(int, float(value))
#define __logf logf
#define __int_as_float(bits) __builtin_bit_cast(float, uint32_t(bits))

#endif
