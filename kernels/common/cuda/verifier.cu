// The benchmark's device side: inputs, a plain reference GEMM, and comparison.
// It shares no code with the kernels that it judges, down to the conversions.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#include "common/gemmery.h"

namespace gemmery::verifier {

constexpr int kThreads = 256, kBlocks = 2048;

enum Fill { kNormal, kIntegers };

struct Strided {
  const void* data;
  int64_t row_stride, column_stride;
};

// The host zeroes it. Non-negative floats order as their bits do.
struct Comparison {
  unsigned long long mismatches, non_zero;
  unsigned long long first_inverted;  // the complement of the first mismatch's index
  unsigned largest_error, largest_reference;
};

__device__ inline float read(const void* data, int dtype, int64_t i) {
  if (dtype == GEMMERY_FP16) return __half2float(static_cast<const __half*>(data)[i]);
  if (dtype == GEMMERY_BF16) return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[i]);
  return static_cast<const float*>(data)[i];
}

__device__ inline void write(void* data, int dtype, int64_t i, float value) {
  if (dtype == GEMMERY_FP16)
    static_cast<__half*>(data)[i] = __float2half_rn(value);
  else if (dtype == GEMMERY_BF16)
    static_cast<__nv_bfloat16*>(data)[i] = __float2bfloat16_rn(value);
  else
    static_cast<float*>(data)[i] = value;
}

__device__ inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

#define FOR_EACH_INDEX(i, count) \
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < (count); i += kBlocks * kThreads)

__global__ void randomize(void* data, int dtype, int64_t count, int fill, uint64_t seed) {
  FOR_EACH_INDEX (i, count) {
    const uint64_t bits = scramble(scramble(seed) + i * 0x9e3779b97f4a7c15);
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    const float normal = radius * cospif((bits & 0xffffff) * 0x1p-23f);
    write(data, dtype, i, fill == kIntegers ? int(bits % 5) - 2 : normal);
  }
}

// A block takes 64x64 outputs. Runs of 16 products are summed in fp32, and the runs in fp64.
__global__ void multiply(Strided a, Strided b, float* c, int dtype, int64_t m, int64_t n,
                         int64_t k) {
  __shared__ float a_part[16][65], b_part[16][65];
  const int64_t across = (n + 63) / 64, row = blockIdx.x / across * 64,
                column = blockIdx.x % across * 64;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  double sums[4][4] = {};
  for (int64_t start = 0; start < k; start += 16) {
    for (int i = y; i < 64; i += 16) {
      const int64_t depth = start + x;
      a_part[x][i] = row + i < m && depth < k
                         ? read(a.data, dtype, (row + i) * a.row_stride + depth * a.column_stride)
                         : 0;
      b_part[x][i] =
          column + i < n && depth < k
              ? read(b.data, dtype, depth * b.row_stride + (column + i) * b.column_stride)
              : 0;
    }
    __syncthreads();
    float run[4][4] = {};
    for (int depth = 0; depth < 16; ++depth)
      for (int i = 0; i < 16; ++i)
        run[i / 4][i % 4] += a_part[depth][y + i / 4 * 16] * b_part[depth][x + i % 4 * 16];
    for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] += run[i / 4][i % 4];
    __syncthreads();
  }
  for (int i = 0; i < 16; ++i) {
    const int64_t r = row + y + i / 4 * 16, s = column + x + i % 4 * 16;
    if (r < m && s < n) c[r * n + s] = sums[i / 4][i % 4];
  }
}

// With `exact`, the output must be the reference rounded to its type.
__global__ void compare(const void* output, int dtype, const float* reference, int64_t count,
                        bool exact, float relative, float absolute, Comparison* result) {
  unsigned mismatches = 0, non_zero = 0, largest_error = 0, largest_reference = 0;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) {
    const float found = read(output, dtype, i), expected = reference[i];
    const float error = fabsf(found - expected);
    float rounded;
    write(&rounded, dtype, 0, expected);
    const bool right =
        exact ? found == read(&rounded, dtype, 0) : error <= relative * fabsf(expected) + absolute;
    if (!right && mismatches++ == 0) atomicMax(&result->first_inverted, ~(unsigned long long)i);
    non_zero += found != 0;
    largest_error = max(largest_error, __float_as_uint(error));
    largest_reference = max(largest_reference, __float_as_uint(fabsf(expected)));
  }
  mismatches = __reduce_add_sync(~0u, mismatches);
  non_zero = __reduce_add_sync(~0u, non_zero);
  largest_error = __reduce_max_sync(~0u, largest_error);
  largest_reference = __reduce_max_sync(~0u, largest_reference);
  if (threadIdx.x % 32) return;
  if (mismatches) atomicAdd(&result->mismatches, mismatches);
  atomicAdd(&result->non_zero, non_zero);
  atomicMax(&result->largest_error, largest_error);
  atomicMax(&result->largest_reference, largest_reference);
}

__global__ void checksum(const uint64_t* words, int64_t count, unsigned long long* result) {
  unsigned long long sum = 0;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) sum += words[i] * (2 * i + 1);
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(result, sum);
}

extern "C" {

GEMMERY_API int verifier_randomize(cudaStream_t stream, void* data, int dtype, int64_t count,
                                   int fill, uint64_t seed) {
  randomize<<<kBlocks, kThreads, 0, stream>>>(data, dtype, count, fill, seed);
  return cudaGetLastError();
}

GEMMERY_API int verifier_multiply(cudaStream_t stream, const void* a, int64_t a_row,
                                  int64_t a_column, const void* b, int64_t b_row, int64_t b_column,
                                  float* c, int dtype, int64_t m, int64_t n, int64_t k) {
  multiply<<<(m + 63) / 64 * ((n + 63) / 64), kThreads, 0, stream>>>(
      {a, a_row, a_column}, {b, b_row, b_column}, c, dtype, m, n, k);
  return cudaGetLastError();
}

GEMMERY_API int verifier_compare(cudaStream_t stream, const void* output, int dtype,
                                 const float* reference, int64_t count, int exact, float relative,
                                 float absolute, Comparison* result) {
  compare<<<kBlocks, kThreads, 0, stream>>>(output, dtype, reference, count, exact, relative,
                                            absolute, result);
  return cudaGetLastError();
}

GEMMERY_API int verifier_checksum(cudaStream_t stream, const uint64_t* words, int64_t count,
                                  unsigned long long* result) {
  checksum<<<kBlocks, kThreads, 0, stream>>>(words, count, result);
  return cudaGetLastError();
}

}  // extern "C"

}  // namespace gemmery::verifier
