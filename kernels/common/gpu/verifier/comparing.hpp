// Compares an output with its reference, by the rule of mismatches.py, and computes checksums.
#pragma once

#include "common/gpu/verifier/formats.hpp"

namespace gemmery::verifier {

using Count = unsigned long long;

// The host zeroes this struct. The last two fields hold doubles, which order as their bits do
// unless negative.
struct Comparison {
  Count mismatches, non_zero, largest_error, largest_reference;
};

struct Tolerance {
  bool exact;  // the output must be the reference, rounded to its type
  double relative, absolute;
};

// Adds the block's values to `total`, or takes the largest of them and it.
template <bool kMaximum>
__device__ inline void reduce(Count value, Count* total) {
  __shared__ Count values[kThreads];
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < 8) {
    for (int i = threadIdx.x + 8; i < kThreads; i += 8)
      value = !kMaximum ? value + values[i] : values[i] > value ? values[i] : value;
    if (value && kMaximum) atomicMax(total, value);
    if (value && !kMaximum) atomicAdd(total, value);
  }
  __syncthreads();
}

__device__ inline float rounded(int dtype, float value) {
  return dtype == GEMMERY_FP32 ? value : decode(format_of(dtype), encode(format_of(dtype), value));
}

// The slow path, for an element that is not simply within its bound and may be a NaN or an
// infinity.
__device__ inline bool right_at_the_limits(int dtype, float found, float expected, float bound) {
  if (expected != expected) return found != found;
  const Format f = format_of(dtype);
  if (dtype != GEMMERY_FP32 && !f.infinite)  // such a type either saturates or gives NaN
    return fabsf(expected) > decode(f, f.largest) &&
           (found != found || found == rounded(dtype, expected));
  const float furthest =
      fabsf(expected) == INFINITY ? expected : expected + copysignf(bound, found);
  return fabsf(found) == INFINITY && found == rounded(dtype, furthest);
}

template <class Number>
struct Tally {
  Count mismatches = 0, non_zero = 0;
  Number largest_error = 0, largest_reference = 0;

  __device__ void add(bool right, Number found, Number error, Number magnitude) {
    mismatches += !right;
    non_zero += found != 0;
    if (!(magnitude < INFINITY)) return;
    if (error > largest_error) largest_error = error;
    if (magnitude > largest_reference) largest_reference = magnitude;
  }

  __device__ void report(Comparison* result) const {
    reduce<false>(mismatches, &result->mismatches);
    reduce<false>(non_zero, &result->non_zero);
    reduce<true>(bits_of(largest_error), &result->largest_error);
    reduce<true>(bits_of(largest_reference), &result->largest_reference);
  }

  __device__ static Count bits_of(double value) {
    const union {
      double value;
      Count bits;
    } both = {value};
    return both.bits;
  }
};

// Every timed launch is compared, so the common types get a loop of their own. 0 is any other.
template <int kDtype>
__global__ void compare(const void* output, int any_dtype, const float* reference, int64_t count,
                        Tolerance tolerance, Comparison* result) {
  const int dtype = kDtype ? kDtype : any_dtype;
  const float relative = tolerance.relative, absolute = tolerance.absolute;
  Tally<float> tally;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) {
    const float found = read(output, dtype, i), expected = reference[i];
    const float error = fabsf(found - expected), bound = relative * fabsf(expected) + absolute;
    const bool near =
        tolerance.exact ? found == rounded(dtype, expected) : error <= bound && bound < INFINITY;
    tally.add(near || right_at_the_limits(dtype, found, expected, bound), found, error,
              fabsf(expected));
  }
  tally.report(result);
}

__global__ void compare_wide(const void* output, int dtype, const void* reference, int64_t count,
                             Tolerance tolerance, Comparison* result) {
  Tally<double> tally;
  FOR_EACH_INDEX (i, count) {
    const double found = read_wide(output, dtype, i), expected = read_wide(reference, dtype, i);
    const double error = __builtin_fabs(found - expected), magnitude = __builtin_fabs(expected);
    bool right = found == expected || (found != found && expected != expected);
    if (!tolerance.exact && magnitude < INFINITY)
      right = error <= tolerance.relative * magnitude + tolerance.absolute;
    else if (dtype == GEMMERY_INT64 || dtype == GEMMERY_UINT64)  // a double holds only 53 bits
      right = static_cast<const int64_t*>(output)[i] == static_cast<const int64_t*>(reference)[i];
    tally.add(right, found, error, magnitude);
  }
  tally.report(result);
}

__global__ void checksum(const uint64_t* words, int64_t count, Count* result) {
  Count sum = 0;
#pragma unroll 4
  FOR_EACH_INDEX (i, count) sum += words[i] * (2 * i + 1);
  reduce<false>(sum, result);
}

extern "C" {

GEMMERY_API int verifier_compare(void* stream, const void* output, int dtype, const void* reference,
                                 int64_t count, int exact, double relative, double absolute,
                                 Comparison* result) {
  const Tolerance tolerance = {bool(exact), relative, absolute};
  if (is_wide(dtype)) {
    LAUNCH(compare_wide, blocks_for(count), output, dtype, reference, count, tolerance, result);
  }
  const auto kernel = dtype == GEMMERY_BF16   ? compare<GEMMERY_BF16>
                      : dtype == GEMMERY_FP16 ? compare<GEMMERY_FP16>
                                              : compare<0>;
  LAUNCH(kernel, blocks_for(count), output, dtype, static_cast<const float*>(reference), count,
         tolerance, result);
}

GEMMERY_API int verifier_checksum(void* stream, const uint64_t* words, int64_t count,
                                  Count* result) {
  LAUNCH(checksum, blocks_for(count), words, count, result);
}

}  // extern "C"

}  // namespace gemmery::verifier
