// The benchmark's device side, for CUDA and HIP: inputs, a plain reference GEMM, and comparison.
// It shares no code with the kernels that it judges, down to the conversions.
#include <math.h>
#include <stdint.h>

#include "common/gemmery.h"

#ifdef __HIP__
#include "common/gpu/hip.hpp"
#define COSINE_OF_TURNS(turns) __builtin_amdgcn_cosf(turns)
#define LAUNCH(kernel, blocks, ...)                                                              \
  hipLaunchKernelGGL(kernel, dim3(blocks), dim3(kThreads), 0, hipStream_t(stream), __VA_ARGS__); \
  return hipGetLastError()
#else
#define COSINE_OF_TURNS(turns) cospif(2 * (turns))
#define LAUNCH(kernel, blocks, ...)                                   \
  kernel<<<blocks, kThreads, 0, cudaStream_t(stream)>>>(__VA_ARGS__); \
  return cudaGetLastError()
#endif

namespace gemmery::verifier {

constexpr int kThreads = 256;

enum Fill { kNormal, kIntegers };

// Element (i, j) is at (i / rows_each, j / columns_each), so that blocks can share a scale.
struct Strided {
  const void* data;
  int64_t row_stride, column_stride, rows_each, columns_each;
};

// The host zeroes it. Non-negative floats order as their bits do.
struct Comparison {
  unsigned long long mismatches, non_zero;
  unsigned largest_error, largest_reference;
};

// A narrow floating-point format. Codes above `largest` are infinite or not numbers.
struct Format {
  int bits, mantissa, bias;
  unsigned largest;
  bool infinite, signed_zero;
};

__device__ inline Format format_of(int dtype) {
  if (dtype == GEMMERY_BF16) return {16, 7, 127, 0x7f7f, true, true};
  if (dtype == GEMMERY_FP16) return {16, 10, 15, 0x7bff, true, true};
  if (dtype == GEMMERY_E4M3) return {8, 3, 7, 0x7e, false, true};
  if (dtype == GEMMERY_E5M2) return {8, 2, 15, 0x7b, true, true};
  return dtype == GEMMERY_E4M3FNUZ ? Format{8, 3, 8, 0x7f, false, false}
                                   : Format{8, 2, 16, 0x7f, false, false};
}

__device__ inline float decode(const Format& f, unsigned code) {
  const unsigned sign = code >> (f.bits - 1), magnitude = code - (sign << (f.bits - 1));
  // Shifted into an fp32's place, a code is its value times a power of two, subnormal or not.
  float value =
      __uint_as_float(magnitude << (23 - f.mantissa)) * __uint_as_float((254 - f.bias) << 23);
  if (magnitude > f.largest) value = f.infinite && magnitude == f.largest + 1 ? INFINITY : NAN;
  if (!f.signed_zero && sign && !magnitude) value = NAN;
  return sign ? -value : value;
}

// To nearest, ties to even.
__device__ inline unsigned encode(const Format& f, float value) {
  const int found = __float_as_uint(fabsf(value)) >> 23, least = 128 - f.bias;
  const int exponent = found > least ? found : least;
  const float steps = rintf(ldexpf(fabsf(value), 127 + f.mantissa - exponent));
  const unsigned code = found == 255 ? ~0u : ((exponent - least) << f.mantissa) + unsigned(steps);
  const unsigned magnitude = code > f.largest ? f.largest + f.infinite : code;
  return magnitude | unsigned(value < 0 && magnitude) << (f.bits - 1);
}

__device__ inline float read(const void* data, int dtype, int64_t i) {
  if (dtype == GEMMERY_FP32) return static_cast<const float*>(data)[i];
  const Format f = format_of(dtype);
  return decode(f, f.bits == 16 ? static_cast<const uint16_t*>(data)[i]
                                : static_cast<const uint8_t*>(data)[i]);
}

__device__ inline void write(void* data, int dtype, int64_t i, float value) {
  const Format f = format_of(dtype);
  if (dtype == GEMMERY_FP32)
    static_cast<float*>(data)[i] = value;
  else if (f.bits == 16)
    static_cast<uint16_t*>(data)[i] = encode(f, value);
  else
    static_cast<uint8_t*>(data)[i] = encode(f, value);
}

__device__ inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

inline unsigned blocks_for(int64_t count) { return count < 2048 * 4096 ? count / 4096 + 1 : 2048; }

#define FOR_EACH_INDEX(i, count) \
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < (count); i += gridDim.x * kThreads)

__global__ void randomize(void* data, int dtype, int64_t count, int fill, uint64_t seed) {
  FOR_EACH_INDEX (i, count) {
    const uint64_t bits = scramble(scramble(seed) + i * 0x9e3779b97f4a7c15);
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    const float normal = radius * COSINE_OF_TURNS((bits & 0xffffff) * 0x1p-24f);
    write(data, dtype, i, fill == kIntegers ? int(bits % 5) - 2 : normal);
  }
}

__device__ inline float scale_at(const Strided& scales, int64_t row, int64_t column) {
  return read(scales.data, GEMMERY_FP32,
              unsigned(row) / unsigned(scales.rows_each) * scales.row_stride +
                  unsigned(column) / unsigned(scales.columns_each) * scales.column_stride);
}

// A block takes 64x64 outputs. Runs of 16 products are summed in fp32, and the runs in fp64.
__global__ void __launch_bounds__(kThreads)
    multiply(Strided a, Strided b, Strided a_scales, Strided b_scales, float* c, int dtype,
             int64_t m, int64_t n, int64_t k) {
  __shared__ float a_part[16][65], b_part[16][65];
  const int64_t across = (n + 63) / 64, row = blockIdx.x / across * 64,
                column = blockIdx.x % across * 64;
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  double sums[4][4] = {};
  for (int64_t start = 0; start < k; start += 16) {
    for (int i = y; i < 64; i += 16) {
      const int64_t depth = start + x, r = row + i, s = column + i;
      float left = 0, right = 0;
      if (r < m && depth < k)
        left = read(a.data, dtype, r * a.row_stride + depth * a.column_stride) *
               (a_scales.data ? scale_at(a_scales, r, depth) : 1);
      if (s < n && depth < k)
        right = read(b.data, dtype, depth * b.row_stride + s * b.column_stride) *
                (b_scales.data ? scale_at(b_scales, depth, s) : 1);
      a_part[x][i] = left, b_part[x][i] = right;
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

// The sum or the maximum over the block, for its first thread.
template <bool kMaximum>
__device__ inline unsigned long long reduce(unsigned long long value) {
  __shared__ unsigned long long values[kThreads];
  for (int half = kThreads / 2; half; half /= 2) {
    values[threadIdx.x] = value;
    __syncthreads();
    const unsigned long long other = values[threadIdx.x ^ half];
    value = kMaximum ? (other > value ? other : value) : value + other;
    __syncthreads();
  }
  return value;
}

// With `exact`, the output must be the reference rounded to its type.
__global__ void compare(const void* output, int dtype, const float* reference, int64_t count,
                        bool exact, float relative, float absolute, Comparison* result) {
  const Format f = format_of(dtype);
  unsigned long long mismatches = 0, non_zero = 0;
  unsigned largest_error = 0, largest_reference = 0;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) {
    const float found = read(output, dtype, i), expected = reference[i];
    const float error = fabsf(found - expected);
    const bool right = !exact                  ? error <= relative * fabsf(expected) + absolute
                       : dtype == GEMMERY_FP32 ? found == expected
                                               : found == decode(f, encode(f, expected));
    mismatches += !right;
    non_zero += found != 0;
    const unsigned error_bits = __float_as_uint(error), bits = __float_as_uint(fabsf(expected));
    if (error_bits > largest_error) largest_error = error_bits;
    if (bits > largest_reference) largest_reference = bits;
  }
  mismatches = reduce<false>(mismatches);
  non_zero = reduce<false>(non_zero);
  largest_error = reduce<true>(largest_error);
  largest_reference = reduce<true>(largest_reference);
  if (threadIdx.x) return;
  atomicAdd(&result->mismatches, mismatches);
  atomicAdd(&result->non_zero, non_zero);
  atomicMax(&result->largest_error, largest_error);
  atomicMax(&result->largest_reference, largest_reference);
}

__global__ void checksum(const uint64_t* words, int64_t count, unsigned long long* result) {
  unsigned long long sum = 0;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) sum += words[i] * (2 * i + 1);
  sum = reduce<false>(sum);
  if (threadIdx.x == 0) atomicAdd(result, sum);
}

extern "C" {

GEMMERY_API int verifier_randomize(void* stream, void* data, int dtype, int64_t count, int fill,
                                   uint64_t seed) {
  LAUNCH(randomize, blocks_for(count), data, dtype, count, fill, seed);
}

// The operands are A, B and their scales, whose data may be null.
GEMMERY_API int verifier_multiply(void* stream, const Strided* operands, float* c, int dtype,
                                  int64_t m, int64_t n, int64_t k) {
  LAUNCH(multiply, (m + 63) / 64 * ((n + 63) / 64), operands[0], operands[1], operands[2],
         operands[3], c, dtype, m, n, k);
}

GEMMERY_API int verifier_compare(void* stream, const void* output, int dtype,
                                 const float* reference, int64_t count, int exact, float relative,
                                 float absolute, Comparison* result) {
  LAUNCH(compare, blocks_for(count), output, dtype, reference, count, bool(exact), relative,
         absolute, result);
}

GEMMERY_API int verifier_checksum(void* stream, const uint64_t* words, int64_t count,
                                  unsigned long long* result) {
  LAUNCH(checksum, blocks_for(count), words, count, result);
}

}  // extern "C"

}  // namespace gemmery::verifier
