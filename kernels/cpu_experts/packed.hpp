// An expert's product with packed weights, by the quantised layers' tiles.
#pragma once

#include "common/cpu/packed_product.hpp"
#include "cpu_experts/operands.hpp"

namespace gemmery::cpu_experts {

template <class C>
class PackedProduct {
  struct Block : C {
    static constexpr int kBlockM = 48, kBlockK = 1024;
  };
  using Tile = cpu::PackedProduct<Block>;

 public:
  static constexpr int64_t kThreadBytes = sizeof(Tile);
  static int64_t shared_bytes(int count, int depth) {
    return smaller(count, Block::kBlockM) * Tile::stride_of(depth) * sizeof(cpu::Floats);
  }

  // Every thread calls this, and it returns once all have ended.
  static void multiply(const Operands& o) {
    const int depth = o.weights.depth, tiles = ceil_div(o.weights.rows, packed::kTileRows);
    auto* const reordered = reinterpret_cast<cpu::Floats*>(o.shared);
    for (int first = 0; first < o.count; first += Block::kBlockM) {
      const int count = smaller(Block::kBlockM, o.count - first);
#pragma omp for
      for (int i = 0; i < count; ++i)
        Tile::reorder(o.rows + int64_t(first + i) * depth, depth,
                      reordered + i * Tile::stride_of(depth));
#pragma omp for schedule(dynamic)
      for (int tile = 0; tile < tiles; ++tile) {
        float totals[Block::kBlockM][packed::kTileRows];
        reinterpret_cast<Tile*>(o.own)->compute(o.weights.line(o.expert, tile), depth, reordered,
                                                count, 1, totals);
        for (int i = 0; i < count; ++i)
          memcpy(o.results + (first + i) * o.stride() + tile * packed::kTileRows, totals[i],
                 sizeof totals[i]);
      }
    }
  }
};

}  // namespace gemmery::cpu_experts
