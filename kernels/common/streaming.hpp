// Streamed input: which tile row comes when, and which signal it waits for.
#pragma once

#include "common/kernel.hpp"

namespace gemmery {

struct Streaming {
  const uint32_t* signals;
  uint32_t* status;
  uint32_t tile_rows, pivot, tiles_per_chunk, chunks;
  uint32_t free_multiprocessors, timeout_ms;

  // A position beyond the matrix, which a cluster may have, stays there.
  GEMMERY_HOST_DEVICE int row_at(uint32_t position) const {
    if (position >= tile_rows) return position;
    return position + pivot < tile_rows ? position + pivot : position + pivot - tile_rows;
  }

  GEMMERY_HOST_DEVICE uint32_t chunk_of(uint32_t row) const {
    return row / tiles_per_chunk % chunks;
  }

  Status read(const gemmery_variant_args& args, int64_t m, int tile_m) {
    constexpr uint32_t kDefaultTimeout = 10000;
    *this = {};
    tile_rows = ceil_div(m, tile_m);
    free_multiprocessors = args.free_multiprocessors;
    if (!args.chunk_signals) return GEMMERY_OK;
    if (!args.status) return fail(GEMMERY_INVALID, "status: signals need a status word");
    if ((reinterpret_cast<uintptr_t>(args.chunk_signals) |
         reinterpret_cast<uintptr_t>(args.status)) %
        4)
      return fail(GEMMERY_INVALID, "pointer: the signals or the status are not aligned to a word");
    if (args.num_chunks == 0) return fail(GEMMERY_INVALID, "num_chunks: it is 0");
    if (!args.tiles_per_chunk_m == !args.rows_per_chunk)
      return fail(GEMMERY_INVALID, "tiles_per_chunk_m: give either it or rows_per_chunk, above 0");
    if (args.tile_idx_pivot_m < 0 || (args.tile_idx_pivot_m && args.pivot_rows))
      return fail(GEMMERY_INVALID, "tile_idx_pivot_m: it is negative, or pivot_rows is given too");
    if (args.rows_per_chunk % tile_m || args.pivot_rows % tile_m)
      return fail(GEMMERY_UNSUPPORTED,
                  "rows_per_chunk: it and pivot_rows must be multiples of this kernel's %d rows",
                  tile_m);
    signals = args.chunk_signals;
    status = args.status;
    pivot = (args.tile_idx_pivot_m + args.pivot_rows / tile_m) % larger(tile_rows, 1u);
    tiles_per_chunk = args.tiles_per_chunk_m + args.rows_per_chunk / tile_m;
    chunks = args.num_chunks;
    timeout_ms = args.timeout_ms ? args.timeout_ms : kDefaultTimeout;
    return GEMMERY_OK;
  }

  // Lowers the `available` workers to leave SMs free for the input's producer. Every `each_takes`
  // SMs hold `each_holds` workers.
  Status spare(int& available, int each_takes, int each_holds) const {
    const int64_t left = available - ceil_div(free_multiprocessors, each_takes) * each_holds;
    if (left < 1)
      return fail(GEMMERY_UNSUPPORTED, "free_multiprocessors: %u leaves none for the GEMM",
                  free_multiprocessors);
    available = left;
    return GEMMERY_OK;
  }
};

}  // namespace gemmery
