// What every kernel implements, and how it reports a failure.
#pragma once

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/gemmery.h"

#ifdef __HIP__
#include "common/gpu/hip.hpp"
#endif

#if defined(__CUDACC__) || defined(__HIP__)
#define GEMMERY_GPU 1
#define GEMMERY_UNROLL _Pragma("unroll")
#define GEMMERY_DEVICE __device__ __forceinline__
#define GEMMERY_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define GEMMERY_UNROLL _Pragma("GCC unroll 64")
#define GEMMERY_DEVICE inline
#define GEMMERY_HOST_DEVICE inline
#endif

#define GEMMERY_TRY(expression)                                               \
  do {                                                                        \
    if (const gemmery_status status_ = (expression); status_) return status_; \
  } while (false)

namespace gemmery {

using Status = gemmery_status;
using Call = gemmery_call;
using Tensor = gemmery_tensor;

struct Plan {
  uint64_t workspace_bytes = 0;
  // Any estimate that is roughly proportional to the time. Dispatch calibrates it with the
  // measurements of nearby problems.
  float cost = 1;
  int operands_per_output = 0;  // where the operands are several lists, each ending in an output
  uint32_t outputs = 0;         // a bit for each operand that is written, unless that is the last
  // Refuses a call whose operands hold a bad index. It is run only on operands in host memory.
  Status (*check_indices)(const Call&) = nullptr;
};

struct Kernel {
  const char* name;
  const char* operation;
  const char* traits;
  Status (*plan)(const Call&, Plan&);
  Status (*run)(const Call&);
};

inline thread_local char last_error[512];

// Messages read "rule: explanation".
__attribute__((format(printf, 2, 3), noinline, cold)) inline Status fail(Status status,
                                                                         const char* format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

// Copies a caller's struct, which starts with its size, over `known`, which holds the defaults. The
// caller may have been built with an older or a newer gemmery.h.
template <class Struct>
Status read_sized(const void* given, const char* name, Struct& known,
                  uint32_t least = sizeof(uint32_t)) {
  constexpr uint32_t kMostBytes = 4096;  // more than that is a size that was never set
  if (!given) return GEMMERY_OK;
  const uint32_t size = *static_cast<const uint32_t*>(given);
  if (size < least || size > kMostBytes || size % sizeof size)
    return fail(GEMMERY_INVALID, "abi: the size of %s is given as %u; here it is %zu", name, size,
                sizeof known);
  for (uint32_t i = sizeof known; i < size; ++i)
    if (static_cast<const char*>(given)[i])
      return fail(GEMMERY_UNSUPPORTED, "abi: byte %u of %s is set, and this library knows only %zu",
                  i, name, sizeof known);
  memcpy(&known, given, size < sizeof known ? size : sizeof known);
  return GEMMERY_OK;
}

// std::conditional_t, without the time that its header takes.
template <bool kFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choice<kFirst, First, Second>::Type;

template <class T>
GEMMERY_HOST_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
GEMMERY_HOST_DEVICE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

GEMMERY_HOST_DEVICE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
GEMMERY_HOST_DEVICE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Lays regions out in a workspace that may start at any address.
class WorkspaceLayout {
 public:
  uint64_t add(uint64_t region_bytes) {
    const uint64_t offset = used_;
    used_ += round_up(region_bytes, kAlignment);
    return offset;
  }

  uint64_t bytes() const { return used_ ? used_ + kAlignment : 0; }

  Status locate(const Call& call, char*& base) const {
    const uint64_t given = call.workspace ? call.workspace_bytes : 0;
    if (given < bytes())
      return fail(GEMMERY_INVALID, "workspace: this call needs %lu bytes and was given %lu",
                  bytes(), given);
    base = reinterpret_cast<char*>(round_up(reinterpret_cast<int64_t>(call.workspace), kAlignment));
    return GEMMERY_OK;
  }

 private:
  static constexpr int kAlignment = 256;
  uint64_t used_ = 0;
};

}  // namespace gemmery
