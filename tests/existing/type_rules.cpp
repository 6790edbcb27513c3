// It compiles only if each type is judged as it should be.
#include <stdint.h>

#include <complex>

#include "common/existing/calling.hpp"

using namespace gemmery;
using namespace gemmery::existing;

#define SAME(Type, Element) static_assert(match_tensor<Type, Element>() == Match::kSame)
#define VIEW(Type, Element) static_assert(match_tensor<Type, Element>() == Match::kView)
#define WRONG(Type, Element) static_assert(match_tensor<Type, Element>() == Match::kWrong)

struct Point {
  float x, y, z;
};
struct Settings {
  int count;
  float scale;
};
struct Rows {
  Point points[40];
};
struct Bytes {
  int8_t values[32];
};
struct Block {
  float scale;
  int8_t values[32];
};
struct alignas(16) Four {
  float x, y, z, w;
};
struct bf16_t {
  uint16_t bits;
};
class Unfinished;
using Row = float (*)[4];
typedef float Vector __attribute__((vector_size(16)));

SAME(const float*, Fp32);
SAME(Row, Fp32);
SAME(double*, Fp64);
SAME(uint16_t*, Bf16);
SAME(bf16_t*, Bf16);
SAME(unsigned*, Int32);
SAME(long long*, Int64);
SAME(size_t*, Int64);
SAME(uint8_t*, E4m3);
SAME(bool*, Uint8);
VIEW(void*, Bf16);
VIEW(const char*, Fp32);
VIEW(std::byte*, Fp32);
VIEW(uint8_t*, Int8);
VIEW(const int*, Int8);
VIEW(uint32_t*, Bf16);
VIEW(uint32_t*, Fp32);
VIEW(Point*, Fp32);
VIEW(Rows*, Fp32);
VIEW(Bytes*, Int8);
VIEW(Block*, Uint8);
VIEW(Four*, Bf16);
VIEW(Vector*, Fp32);
VIEW(std::complex<float>*, Fp32);
VIEW(Unfinished*, Uint8);
WRONG(float*, Bf16);
WRONG(float*, Fp64);
WRONG(float*, Int32);
WRONG(double*, Fp32);
WRONG(int*, Fp32);
WRONG(int*, Int64);
WRONG(long*, Int32);
WRONG(uint16_t*, Fp32);
WRONG(int8_t*, Fp32);
WRONG(bf16_t*, Fp16);
WRONG(Point*, Fp64);
WRONG(Rows*, Bf16);
WRONG(Settings*, Int8);
WRONG(Settings*, Fp32);
WRONG(Block*, Int8);
WRONG(float**, Fp32);
WRONG(float, Fp32);

static_assert(match_workspace<float*, Uint8>() == Match::kView);
static_assert(match_stream<void*>() == Match::kSame && match_stream<float*>() == Match::kWrong);
static_assert(match_number<size_t, int32_t>() == Match::kSame);
static_assert(match_number<double, float>() == Match::kView);
static_assert(match_number<float, int64_t>() == Match::kView);
static_assert(match_number<float, double>() == Match::kWrong);
static_assert(match_number<int, float>() == Match::kWrong);
static_assert(match_number<float*, int64_t>() == Match::kWrong);
static_assert(match_number<Settings, int64_t>() == Match::kWrong);

#ifdef __NVCC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

SAME(half*, Fp16);
SAME(const half2*, Fp16);
SAME(__nv_bfloat162*, Bf16);
SAME(__nv_fp8_e4m3*, E4m3);
VIEW(float2*, Fp32);
VIEW(float4*, Fp32);
VIEW(uint4*, Fp16);
VIEW(uint2*, Bf16);
VIEW(char4*, Int8);
WRONG(half*, Bf16);
WRONG(half*, Fp32);
WRONG(__nv_bfloat16*, Fp16);
WRONG(__nv_fp8_e5m2*, E4m3);
WRONG(float2*, Fp64);
WRONG(cudaStream_t, Fp32);
static_assert(match_stream<cudaStream_t>() == Match::kSame);
static_assert(match_number<half, float>() == Match::kView);
#endif
