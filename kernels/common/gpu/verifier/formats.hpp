// The verifier's own conversions, so that a mistake in the kernels' cannot hide itself.
#pragma once

#include <math.h>

#include "common/gpu/verifier/launching.hpp"

namespace gemmery::verifier {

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

// Rounds to nearest, ties to even.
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

// The types whose reference is stored in that type itself, rather than as fp32.
__host__ __device__ inline bool is_wide(int dtype) { return dtype >= GEMMERY_INT32; }

__device__ inline double read_wide(const void* data, int dtype, int64_t i) {
  if (dtype == GEMMERY_FP64) return static_cast<const double*>(data)[i];
  if (dtype == GEMMERY_INT64) return static_cast<const int64_t*>(data)[i];
  if (dtype == GEMMERY_INT32) return static_cast<const int32_t*>(data)[i];
  if (dtype == GEMMERY_INT16) return static_cast<const int16_t*>(data)[i];
  if (dtype == GEMMERY_UINT64) return static_cast<const uint64_t*>(data)[i];
  if (dtype == GEMMERY_UINT32) return static_cast<const uint32_t*>(data)[i];
  if (dtype == GEMMERY_UINT16) return static_cast<const uint16_t*>(data)[i];
  if (dtype == GEMMERY_INT8) return static_cast<const int8_t*>(data)[i];
  return static_cast<const uint8_t*>(data)[i];
}

}  // namespace gemmery::verifier
