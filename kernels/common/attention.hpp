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

// The keys from `first` up to `end`, which is never below it.
struct Keys {
  int first, end;

  GEMMERY_HOST_DEVICE int count() const { return end - first; }
};

// Where one sequence lies. A key is numbered by its place on the tokens' axis of k, or in a paged
// cache by its place in the sequence's pages.
struct Sequence {
  int q_outer, q_first, q_count;  // Query t is q.at(q_outer, q_first + t, head).
  int kv_outer;                   // Without pages, key j is k.at(kv_outer, j, head).
  Keys keys;      // those that any query sees; other keys, values and pages may hold anything
  int diagonal;   // Query t stands at key diagonal + t.
  bool is_valid;  // If an offset is out of range, it has no keys and its outputs are to be NaN.
};

struct Attention {
  static constexpr int kLargestExtent = 1 << 29;  // so that sums of a few positions fit an int
  static constexpr int kNoLimit = 2 * kLargestExtent - 1;

  HeadVectors<const uint16_t> q, k, v;
  HeadVectors<uint16_t> out;
  Strided<Fp32, 3, true> lse;  // its data is null unless the caller asks for it
  // Each of these is null unless the call has it.
  const int32_t *lengths, *starts, *q_offsets, *cu_seqlens_q, *cu_seqlens_k, *table;
  const float* sinks;  // a logit for each head, which is neither scaled nor capped
  int64_t table_stride;
  int batch;  // the sequences
  int q_len;  // the queries of each sequence, or of all together if they are packed
  int heads, kv_heads;
  int head_dim;          // a multiple of 8, up to the variant's
  int capacity;          // the most keys that a sequence can have
  int pages, page_size;  // the first two extents of k, with or without pages
  int left, right;       // the keys that a query sees on each side of its own, or kNoLimit
  bool causal;           // If so, `right` is 0.
  float scale;
  float softcap;  // Unless it is 0, a score is softcap * tanh(scale * q k / softcap).

  GEMMERY_HOST_DEVICE int group() const { return heads / kv_heads; }

  // The offsets and the pages are the caller's, so a kernel checks each before it relies on it.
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

  // Whether this sequence's packed queries follow the previous one's, within q. If any sequence's
  // do not, no row has one owner, and every output is to be NaN.
  GEMMERY_HOST_DEVICE bool packs_in_order(int index) const {
    const int first = cu_seqlens_q[index], end = cu_seqlens_q[index + 1];
    return (index ? first >= 0 : first == 0) && first <= end && end <= q_len;
  }

  // The ranges lie within the operands, whatever the offsets hold. With packed queries the index
  // may also be `batch`: that gives the rows after the last sequence, which see no key.
  GEMMERY_HOST_DEVICE Sequence sequence(int index) const {
    Sequence s = {index, 0, q_len, index, {0, 0}, 0, true};
    if (cu_seqlens_q) {
      s.q_outer = 0, s.q_first = within(cu_seqlens_q[index], 0, q_len);
      s.q_count = q_len - s.q_first;
      if (index == batch) return s.kv_outer = 0, s;
      s.q_count = within(cu_seqlens_q[index + 1], s.q_first, q_len) - s.q_first;
    }
    Keys keys = {starts ? starts[index] : 0, length(index)};
    if (cu_seqlens_k) s.kv_outer = 0, keys = {cu_seqlens_k[index], cu_seqlens_k[index + 1]};
    const int offset = q_offsets ? q_offsets[index] : 0;
    s.is_valid = is_length(keys.end) && unsigned(keys.first) <= unsigned(keys.end) &&
                 offset == within(offset, -kLargestExtent, kLargestExtent);
    if (!s.is_valid || !s.q_count) return s;
    s.keys = keys, s.diagonal = q_offsets ? offset : keys.end - s.q_count;
    s.keys = seen(s, 0, s.q_count - 1);
    return s;
  }

  // The keys that any of a sequence's queries from `first` to `last` sees. Both ends rise with the
  // query. A query past the sequence's last counts as the last.
  GEMMERY_HOST_DEVICE Keys seen(const Sequence& s, int first, int last) const {
    const auto own = [&](int token) { return s.diagonal + smaller(token, s.q_count - 1); };
    const int begin = within(own(first) - left, s.keys.first, s.keys.end);
    return {begin, within(own(last) + right + 1, begin, s.keys.end)};
  }

  // Checks the offsets and the page table, if they are in host memory.
  Status check_indices() const {
    for (int i = 0; i < batch; ++i) {
      if (cu_seqlens_q && !packs_in_order(i))
        return fail(GEMMERY_INVALID,
                    "cu_seqlens_q: entries %d and %d are %d and %d; they must rise from 0 to at "
                    "most the %d tokens",
                    i, i + 1, cu_seqlens_q[i], cu_seqlens_q[i + 1], q_len);
      const Sequence s = sequence(i);
      if (!s.is_valid) return explain_invalid(i);
      if (!table || !s.keys.count()) continue;
      for (int index = s.keys.first / page_size; index * page_size < s.keys.end; ++index)
        if (!is_page(page(i, index)))
          return fail(GEMMERY_INVALID,
                      "page_table: page_table[%d, %d] is %d, and the cache has pages 0 to %d", i,
                      index, page(i, index), pages - 1);
    }
    return GEMMERY_OK;
  }

  // How many keys a query sees under the causal mask alone, which is aligned to the end.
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
    const int64_t sequences = a.cu_seqlens_q.data ? a.cu_seqlens_q.extent[0] - 1 : a.batch;
    if constexpr (kCache == Cache::kNone) {
      causal = Variant::kCausal, cu_seqlens_k = a.cu_seqlens_k.data;
    } else {
      causal = a.causal, lengths = a.lengths.data;
      starts = a.starts.data, q_offsets = a.q_offsets.data;
    }
    if constexpr (kCache == Cache::kPaged) {
      table = a.page_table.data, table_stride = a.page_table.stride[0];
      keys = smaller<double>(double(keys) * a.page_table.extent[1], INT32_MAX);
    }
    const int64_t extents[] = {sequences, a.heads, a.q_len, keys, a.k.extent[0], a.k.extent[1]};
    for (int64_t extent : extents)
      if (extent > kLargestExtent)
        return fail(GEMMERY_UNSUPPORTED, "shape: an extent of %ld is above the limit of %d", extent,
                    kLargestExtent);
    if (!(a.scale >= FLT_MIN && a.scale <= FLT_MAX / 2))
      return fail(GEMMERY_INVALID, "scale: it is %g, and must be finite and above 0", a.scale);
    if (!(a.softcap == 0 || (a.softcap >= 1e-6f && a.softcap <= 1e9f)))
      return fail(GEMMERY_INVALID, "softcap: it is %g, and must be 0 or from 1e-6 to 1e9",
                  a.softcap);
    if (a.left_span < 0 || a.right_span < 0)
      return fail(GEMMERY_INVALID, "window: its spans are %d and %d, and neither may be negative",
                  a.left_span, a.right_span);
    q = q.of(a.q), k = k.of(a.k), v = v.of(a.v), out = out.of(a.out), lse = a.lse;
    cu_seqlens_q = a.cu_seqlens_q.data, sinks = a.sinks.data;
    batch = sequences, heads = a.heads, kv_heads = a.kv_heads, q_len = a.q_len;
    pages = a.k.extent[0], page_size = a.k.extent[1], capacity = pages ? keys : 0;
    head_dim = a.head_dim, scale = a.scale, softcap = a.softcap;
    left = a.left_span ? smaller(a.left_span - 1, +kNoLimit) : kNoLimit;
    right = causal ? 0 : a.right_span ? smaller(a.right_span - 1, +kNoLimit) : kNoLimit;
    return GEMMERY_OK;
  }

 private:
  GEMMERY_HOST_DEVICE static int within(int value, int least, int most) {
    return smaller(larger(value, least), most);
  }

  Status explain_invalid(int i) const {
    if (cu_seqlens_k)
      return fail(GEMMERY_INVALID,
                  "cu_seqlens_k: entries %d and %d are %d and %d; they must rise from 0 to at most "
                  "the %d tokens",
                  i, i + 1, cu_seqlens_k[i], cu_seqlens_k[i + 1], capacity);
    if (!is_length(length(i)))
      return fail(GEMMERY_INVALID, "lengths: lengths[%d] is %d, and the cache holds 0 to %d keys",
                  i, length(i), capacity);
    if (starts && unsigned(starts[i]) > unsigned(length(i)))
      return fail(GEMMERY_INVALID, "starts: starts[%d] is %d, and must be from 0 to its length, %d",
                  i, starts[i], length(i));
    return fail(GEMMERY_INVALID, "q_offsets: q_offsets[%d] is %d, and must be within %d of 0", i,
                q_offsets[i], kLargestExtent);
  }
};

// A family gets only plain calls, unless its Implementation has `kTakesMasks = true`. A plain call
// has the variant's own head size, and no mask but the causal one and `lengths`.
template <class Implementation, class = void>
constexpr bool kTakesMasks = false;
template <class Implementation>
constexpr bool kTakesMasks<Implementation, decltype(void(Implementation::kTakesMasks))> =
    Implementation::kTakesMasks;

// Adds the checks that a declaration cannot state, since they depend on which operands are given.
template <class Arguments, class Implementation, int kHeadDim, Cache kCache>
struct AttentionChecks {
  static Status plan(const Arguments& a, const Call& call, Plan& plan) {
    GEMMERY_TRY(check_sequences(a));
    if (const char* feature = first_feature(a); feature && !kTakesMasks<Implementation>)
      return fail(GEMMERY_UNSUPPORTED, "mask: this kernel does not take %s", feature);
    return Implementation::plan(a, call, plan);
  }

  static Status run(const Arguments& a, const Call& call) { return Implementation::run(a, call); }

 private:
  static Status check_sequences(const Arguments& a) {
    const bool is_packed = a.cu_seqlens_q.stride[0];  // Even an empty operand has a stride.
    const int64_t wanted = is_packed ? a.cu_seqlens_q.extent[0] - 1 : a.batch;
    int64_t given = a.k.extent[0];
    if (is_packed && (a.batch != 1 || wanted < 1))
      return fail(GEMMERY_INVALID,
                  "shape: packed queries need a batch of 1, and two or more cu_seqlens_q");
    if constexpr (kCache == Cache::kNone) {
      if (is_packed != bool(a.cu_seqlens_k.stride[0]))
        return fail(GEMMERY_INVALID,
                    "cu_seqlens_k: without a cache, queries and keys are packed together or not");
      if (is_packed && given == 1) return GEMMERY_OK;
      if (is_packed) return fail(GEMMERY_INVALID, "shape: packed keys need a batch of 1");
    }
    if constexpr (kCache == Cache::kPaged) given = a.lengths.extent[0];
    if (given == wanted) return GEMMERY_OK;
    return fail(GEMMERY_INVALID, "shape: axis 0 of %s has the extent %ld, and must have %ld",
                kCache == Cache::kPaged ? "lengths" : "k", given, wanted);
  }

  static const char* first_feature(const Arguments& a) {
    if (a.head_dim != kHeadDim) return "a head size below its variant's";
    if (a.left_span || a.right_span) return "a window";
    if (a.softcap != 0) return "a softcap";
    if (a.sinks.data) return "sinks";
    if (a.cu_seqlens_q.data) return "packed sequences";
    if constexpr (kCache != Cache::kNone)
      if (a.starts.data || a.q_offsets.data || !a.lengths.data) return "starts or q_offsets";
    return nullptr;
  }
};

template <class Arguments, class Implementation, int kHeadDim, Cache kCache>
using CheckedAttention =
    Checked<Arguments, AttentionChecks<Arguments, Implementation, kHeadDim, kCache>>;

}  // namespace gemmery
