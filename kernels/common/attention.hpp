// An attention call, in one form for every variant and family.
#pragma once

#include <float.h>

#include "common/tensors.hpp"

namespace gemmery {

enum class Cache { kNone, kContiguous, kPaged };

// (batch, tokens, heads, head_dim), or for a paged cache (pages, page_size, heads, head_dim).
template <class Bits>
struct HeadVectors {
  Bits* data;
  int64_t outer_stride, token_stride, head_stride;

  template <class Given>
  static HeadVectors of(const Given& tensor) {
    return {tensor.data, tensor.stride[0], tensor.stride[1], tensor.stride[2]};
  }

  GEMMERY_HOST_DEVICE Bits* at(int outer, int token, int head) const {
    return data + outer * outer_stride + token * token_stride + head * head_stride;
  }
};

struct Attention {
  static constexpr int kLargestExtent = 1 << 29;  // so that sums of a few positions fit an int

  HeadVectors<const uint16_t> q, k, v;
  HeadVectors<uint16_t> out;
  Strided<Fp32, 3, true> lse;      // its data is null unless the caller asks for it
  const int32_t *lengths, *table;  // null without a cache, and without pages
  int64_t table_stride;
  int batch, heads, kv_heads, q_len;
  int capacity;          // the most keys that a sequence can have
  int pages, page_size;  // without pages, each sequence counts as one
  bool causal;
  float scale;

  GEMMERY_HOST_DEVICE int group() const { return heads / kv_heads; }

  // The lengths and the pages are the caller's, so a kernel checks each before it relies on it.
  GEMMERY_HOST_DEVICE int length(int sequence) const {
    return lengths ? lengths[sequence] : capacity;
  }
  GEMMERY_HOST_DEVICE int page(int sequence, int index) const {
    return table[sequence * table_stride + index];
  }
  GEMMERY_HOST_DEVICE bool is_length(int keys) const {
    return unsigned(keys) <= unsigned(capacity);
  }
  GEMMERY_HOST_DEVICE bool is_page(int number) const { return unsigned(number) < unsigned(pages); }

  // Checks lengths and a page table that are in host memory. Entries past a sequence's length may
  // hold anything.
  Status check_indices() const {
    for (int sequence = 0; lengths && sequence < batch; ++sequence) {
      const int keys = length(sequence);
      if (!is_length(keys))
        return fail(GEMMERY_INVALID, "lengths: lengths[%d] is %d, and the cache holds 0 to %d keys",
                    sequence, keys, capacity);
      for (int index = 0; table && index * page_size < keys; ++index)
        if (!is_page(page(sequence, index)))
          return fail(GEMMERY_INVALID,
                      "page_table: page_table[%d, %d] is %d, and the cache has pages 0 to %d",
                      sequence, index, page(sequence, index), pages - 1);
    }
    return GEMMERY_OK;
  }

  // How many keys a query sees. The causal mask is aligned to the end.
  GEMMERY_HOST_DEVICE int visible(int token, int length) const {
    return causal ? larger(length - larger(q_len - 1 - token, 0), 0) : length;
  }

  // The factor that turns a product of q and k into a power of two.
  GEMMERY_HOST_DEVICE float scale_log2() const { return scale * 1.44269504f; }

  // The variant gives kCache, and without a cache kCausal.
  template <class Variant, class Arguments>
  Status read(const Arguments& a) {
    constexpr Cache kCache = Variant::kCache;
    *this = {};
    int64_t keys = a.k.extent[1];
    if constexpr (kCache == Cache::kNone)
      causal = Variant::kCausal;
    else
      causal = a.causal, lengths = a.lengths.data;
    if constexpr (kCache == Cache::kPaged) {
      table = a.page_table.data, table_stride = a.page_table.stride[0];
      keys = smaller<double>(double(keys) * a.page_table.extent[1], INT32_MAX);
    }
    const int64_t extents[] = {a.batch, a.heads, a.q_len, keys, a.k.extent[0], a.k.extent[1]};
    for (int64_t extent : extents)
      if (extent > kLargestExtent)
        return fail(GEMMERY_UNSUPPORTED, "shape: an extent of %ld is above the limit of %d", extent,
                    kLargestExtent);
    if (!(a.scale >= FLT_MIN && a.scale <= FLT_MAX / 2))
      return fail(GEMMERY_INVALID, "scale: it is %g, and must be finite and above 0", a.scale);
    q = q.of(a.q), k = k.of(a.k), v = v.of(a.v), out = out.of(a.out), lse = a.lse;
    batch = a.batch, heads = a.heads, kv_heads = a.kv_heads, q_len = a.q_len;
    pages = a.k.extent[0], page_size = a.k.extent[1], capacity = pages ? keys : 0;
    scale = a.scale;
    return GEMMERY_OK;
  }
};

}  // namespace gemmery
