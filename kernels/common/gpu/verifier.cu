// The benchmark's device side, for CUDA and HIP. This file makes inputs and moves them into place.
// The verifier shares no code with the kernels that it judges, down to the conversions.
#include "common/gpu/verifier/comparing.hpp"
#include "common/gpu/verifier/gemm.hpp"

#ifdef __HIP__
#define COSINE_OF_TURNS(turns) __builtin_amdgcn_cosf(turns)
#else
#define COSINE_OF_TURNS(turns) cospif(2 * (turns))
#endif

namespace gemmery::verifier {

__device__ inline uint64_t scramble(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Standard normal values, or whole numbers from -2 to 2.
__global__ void randomize(void* data, int dtype, int64_t count, bool integers, uint64_t seed,
                          float scale) {
  FOR_EACH_INDEX (i, count) {
    const uint64_t bits = scramble(scramble(seed) + i * 0x9e3779b97f4a7c15);
    const float radius = sqrtf(-2 * logf(((bits >> 40) + 1) * 0x1p-24f));
    const float normal = radius * COSINE_OF_TURNS((bits & 0xffffff) * 0x1p-24f);
    const float value = scale * (integers ? int(bits % 5) - 2 : normal);
    if (dtype != GEMMERY_FP64)
      write(data, dtype, i, value);
    else  // with more bits than fp32 has, or a kernel could drop them unseen
      static_cast<double*>(data)[i] = value * (integers ? 1 : 1 + (bits >> 24 & 0xffff) * 0x1p-40);
  }
}

constexpr int kRank = GEMMERY_MAX_DECLARED_RANK, kLine = kRank - 2, kLast = kRank - 1;

// The strides count elements, and the last axis is the contiguous one.
struct Move {
  void* to;
  const void* source;
  int64_t to_stride[kRank], source_stride[kRank], extent[kRank];

  __host__ __device__ int64_t layers() const {
    return extent[0] * extent[1] * extent[2] * extent[3];
  }
};

// A block takes a piece of the last two axes at a time, so that short lines keep it busy too.
constexpr int64_t kPiece = 16 * kThreads;

template <class Bits>
__global__ void move(Move m) {
  const int64_t length = m.extent[kLast], width = length < kPiece ? length : kPiece;
  const int64_t height = kPiece / width, across = (length + width - 1) / width;
  const int64_t down = (m.extent[kLine] + height - 1) / height;
  for (int64_t piece = blockIdx.x; piece < m.layers() * down * across; piece += gridDim.x) {
    const int64_t first_line = piece / across % down * height, first = piece % across * width;
    Bits* to = static_cast<Bits*>(m.to);
    const Bits* source = static_cast<const Bits*>(m.source);
    int64_t layer = piece / (down * across);
#pragma unroll
    for (int axis = kLine - 1; axis >= 0; layer /= m.extent[axis--]) {
      to += layer % m.extent[axis] * m.to_stride[axis];
      source += layer % m.extent[axis] * m.source_stride[axis];
    }
#pragma unroll 4
    for (unsigned i = threadIdx.x; i < width * height; i += kThreads) {
      const int64_t line = first_line + i / unsigned(width), at = first + i % unsigned(width);
      if (line < m.extent[kLine] && at < length)
        to[line * m.to_stride[kLine] + at * m.to_stride[kLast]] =
            source[line * m.source_stride[kLine] + at * m.source_stride[kLast]];
    }
  }
}

// Keeps the GPU busy for about 200 microseconds, which is longer than the host takes to queue a
// launch and its copies.
__global__ void stall(int) {
#ifdef __HIP__
  const auto now = [] { return int64_t(__builtin_amdgcn_s_memrealtime()); };
  constexpr int64_t kTicks = 20000;
#else
  const auto now = [] { return clock64(); };
  constexpr int64_t kTicks = 400000;
#endif
  for (const int64_t start = now(); threadIdx.x == 0 && now() - start < kTicks;) continue;
}

// The least that a kernel of a model does: it loads and stores, in about a microsecond.
__global__ void increment(unsigned* counter) {
  if (threadIdx.x == 0) ++*counter;
}

extern "C" {

GEMMERY_API int verifier_randomize(void* stream, void* data, int dtype, int64_t count, int integers,
                                   uint64_t seed, float scale) {
  LAUNCH(randomize, blocks_for(count), data, dtype, count, bool(integers), seed, scale);
}

GEMMERY_API int verifier_move(void* stream, const Move* m, int element_bytes) {
  const auto kernel = element_bytes == 1   ? move<uint8_t>
                      : element_bytes == 2 ? move<uint16_t>
                      : element_bytes == 4 ? move<uint32_t>
                                           : move<uint64_t>;
  LAUNCH(kernel, blocks_for(m->layers() * m->extent[kLine] * m->extent[kLast]), *m);
}

GEMMERY_API int verifier_increment(void* stream, unsigned* counter) {
  LAUNCH(increment, 1, counter);
}

GEMMERY_API int verifier_stall(void* stream) { LAUNCH(stall, 1, 0); }

}  // extern "C"

}  // namespace gemmery::verifier
