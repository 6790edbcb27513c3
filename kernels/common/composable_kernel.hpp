// Composable Kernel's eleven host-pointer functions, with its return codes, over a library's one
// plain GEMM. Include it once, and define gemmery::dispatcher::kDescription.
#pragma once

#include <time.h>

#include "common/exports.hpp"

namespace gemmery::dispatcher {

struct Description {
  gemmery_dtype input, output;
  bool row_major_a, row_major_b;
  int config[9];      // tile, warp tile and warps, each as m, n, k
  const char* entry;  // the registry's, as JSON
};

extern const Description kDescription;
inline bool initialized, registered;

inline const Kernel& kernel() { return *catalogue().kernels[0]; }

// A call on dense operands, together with the structs that it points to.
struct Product {
  Tensor operands[3];
  Call call = {};

  Product(const void* a, const void* b, void* c, int64_t m, int64_t n, int64_t k) {
    const Description& d = kDescription;
    operands[0] = gemmery_matrix(a, d.input, m, k, d.row_major_a ? k : 1, d.row_major_a ? 1 : m);
    operands[1] = gemmery_matrix(b, d.input, k, n, d.row_major_b ? n : 1, d.row_major_b ? 1 : k);
    operands[2] = gemmery_matrix(c, d.output, m, n, n, 1);
    call.size = sizeof call, call.operand_count = 3, call.operands = operands, call.options = "";
  }
};

// A device that is absent or fails declines no shape: the run reports it.
inline bool takes(int64_t m, int64_t n, int64_t k) {
  if (m < 1 || n < 1 || k < 1) return false;
  const auto apart = [](uint64_t index) { return reinterpret_cast<void*>(index << 56); };
  Plan plan;
  const Status status = kernel().plan(Product(apart(1), apart(2), apart(3), m, n, k).call, plan);
  return status == GEMMERY_OK || status == GEMMERY_DEVICE_ERROR;
}

inline int copy_name(char* buffer, int size) {
  if (!buffer || size <= 0) return -1;
  snprintf(buffer, size, "%s", kernel().name);
  return 0;
}

inline const char* registry() {
  static char json[2048];
  char stamp[32];
  const time_t now = time(nullptr);
  tm utc;
  strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&now, &utc));
  snprintf(json, sizeof json,
           "{\"metadata\": {\"timestamp\": \"%s\", \"total_kernels\": %d, \"export_version\": "
           "\"1.0\", \"dispatcher_version\": \"1.0.0\"}, \"statistics\": {\"by_datatype\": {}, "
           "\"by_pipeline\": {}, \"by_scheduler\": {}}, \"kernels\": [%s]}",
           stamp, registered, registered ? kDescription.entry : "");
  return json;
}

extern "C" {

GEMMERY_API int dispatcher_initialize() { return initialized = registered = true, 0; }
GEMMERY_API int dispatcher_init() { return initialized = registered = true, 0; }
GEMMERY_API void dispatcher_cleanup() { initialized = false; }
GEMMERY_API int dispatcher_get_kernel_count() { return registered; }
GEMMERY_API const char* dispatcher_get_kernel_name() { return kernel().name; }
GEMMERY_API const char* dispatcher_export_registry_json() { return registry(); }

GEMMERY_API int dispatcher_get_kernel_name_at(int index, char* buffer, int size) {
  return registered && index == 0 ? copy_name(buffer, size) : -1;
}

// For a shape that the kernel takes, this returns 1, and dispatcher_select_kernel returns 0.
GEMMERY_API int dispatcher_is_supported(int64_t m, int64_t n, int64_t k) {
  return initialized && takes(m, n, k);
}

GEMMERY_API int dispatcher_select_kernel(int64_t m, int64_t n, int64_t k, char* buffer, int size) {
  return initialized && takes(m, n, k) ? copy_name(buffer, size) : -1;
}

GEMMERY_API int dispatcher_get_kernel_config(int* tile_m, int* tile_n, int* tile_k,
                                             int* warp_tile_m, int* warp_tile_n, int* warp_tile_k,
                                             int* warp_m, int* warp_n, int* warp_k) {
  if (!initialized) return -1;
  int* const fields[] = {tile_m,      tile_n, tile_k, warp_tile_m, warp_tile_n,
                         warp_tile_k, warp_m, warp_n, warp_k};
  for (int i = 0; i < 9; ++i)
    if (fields[i]) *fields[i] = kDescription.config[i];
  return 0;
}

// Takes dense host arrays, and times 20 launches, or 3 on the cpu. Returns 0, or -2 for a declined
// shape, or -1 for another failure.
GEMMERY_API int dispatcher_run_gemm(const void* a, const void* b, void* c, int64_t m, int64_t n,
                                    int64_t k, float* time_ms) {
  if (!initialized || !a || !b || !c) return -1;
  if (!takes(m, n, k)) {
    if (time_ms) *time_ms = -1;
    return -2;
  }
  const Product product(a, b, c, m, n, k);
  return check_platform() || run_on_host_operands(kernel(), product.call, time_ms) ? -1 : 0;
}

}  // extern "C"

}  // namespace gemmery::dispatcher
