// Reads inline PTX, and has the instructions that finish at once. Only what the shipped kernels use
// is here, and any other instruction is a fault when it is reached.
#include "floats.hpp"
#include "machine.hpp"

namespace model {

struct Instruction {
  Action action;
  std::vector<int> order;
};

namespace {

using In = const Operands&;
constexpr int kFp16 = 1, kBf16 = 2;

uint32_t rounded(int type, float value) {
  if (value != value) return 0x7fff;
  if (type == kFp16) return __builtin_bit_cast(uint16_t, _Float16(value));
  const uint32_t bits = __builtin_bit_cast(uint32_t, value);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

float flushed(float value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

template <class Function>
Action on_float(Function function) {
  return [=](In o) { *o.place<float>(0) = function(*o.place<float>(1)); };
}

template <class Function>
Action on_pairs(int type, Function function) {
  return [=](In o) {
    const auto half = [&](int shift) {
      const auto value = [&](int i) { return ::decode(type, o[i] >> shift & 0xffff); };
      return rounded(type, function(value(1), value(2))) << shift;
    };
    *o.place<uint32_t>(0) = half(0) | half(16);
  };
}

// mma.sync's operands are four sums, four registers of A, two of B, and the sums again.
Action multiply_16x8x16(int type) {
  return [=](In own) {
    as_warp(own, [=](const Operands* const* lanes) {
      const auto element = [&](int line, int k, int operand) {
        return ::decode(type, lanes[line * 4 + k % 8 / 2]->place<uint16_t>(operand)[k % 2]);
      };
      for (int row = 0; row < 16; ++row)
        for (int column = 0; column < 8; ++column) {
          float sum = 0;
          for (int k = 0; k < 16; ++k)
            sum += element(row % 8, k, 4 + row / 8 + k / 8 * 2) * element(column, k, 8 + k / 8);
          *lanes[row % 8 * 4 + column / 2]->place<float>(row / 8 * 2 + column % 2) += sum;
        }
    });
  };
}

Action decode_arithmetic(const Text& text) {
  const int type = text.has(".bf16") ? kBf16 : kFp16;
  if (text.has("mma.sync.aligned.m16n8k16")) return multiply_16x8x16(type);
  if (text.has("mov.f32")) return on_float([](float x) { return x; });
  if (text.has("rcp.approx.ftz")) return on_float([](float x) { return flushed(1 / flushed(x)); });
  if (text.has("ex2.approx.ftz")) return on_float([](float x) { return flushed(exp2f(x)); });
  if (text.has("tanh.approx")) return on_float(tanhf);
  if (text.has("mul.rn.")) return on_pairs(type, std::multiplies<float>());
  if (text.has("fma.rn.") && text.has("16x2"))
    return [=](In o) {
      const auto half = [&](int shift) {
        const auto value = [&](int i) { return ::decode(type, o[i] >> shift & 0xffff); };
        return rounded(type, fmaf(value(1), value(2), value(3))) << shift;
      };
      *o.place<uint32_t>(0) = half(0) | half(16);
    };
  if (text.has("sub.rn.")) return on_pairs(type, std::minus<float>());
  if (text.has("cvt.f32.f16")) return [](In o) { *o.place<float>(0) = ::decode(kFp16, o[1]); };
  if (text.has("16x2.f32"))
    return [=](In o) {
      *o.place<uint32_t>(0) =
          rounded(type, *o.place<float>(1)) << 16 | rounded(type, *o.place<float>(2));
    };
  if (text.has("prmt.b32 %0, %0, 0,"))
    return [](In o) {
      uint32_t result = 0;
      for (int byte = 0; byte < 4; ++byte) {
        const int selector = o[2] >> 4 * byte & 15;
        const int8_t chosen = uint64_t(uint32_t(o[1])) >> 8 * (selector & 7);
        result |= uint32_t(uint8_t(selector & 8 ? chosen >> 7 : chosen)) << 8 * byte;
      }
      *o.place<uint32_t>(0) = result;
    };
  if (text.has("lop3.b32"))
    return [table = text.number_after("%2, ")](In o) {
      const uint32_t a = o[1], b = o[2], c = o[3];
      uint32_t result = 0;
      for (int row = 0; row < 8; ++row)
        if (table >> row & 1)
          result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      *o.place<uint32_t>(0) = result;
    };
  return nullptr;
}

// Lanes 8i to 8i + 7 give the lines of matrix i, and each lane has two elements of each matrix.
Action move_matrices(bool stores, bool transposes) {
  return [=](In own) {
    as_warp(own, [=](const Operands* const* all) {
      for (int matrix = 0; matrix < 4; ++matrix)
        for (int line = 0; line < 8; ++line) {
          auto* const there =
              reinterpret_cast<uint16_t*>(in_shared((*all[8 * matrix + line])[stores ? 0 : 4], 16));
          for (int x = 0; x < 8; ++x) {
            const int element = transposes ? 8 * x + line : 8 * line + x;
            uint16_t& here = all[element / 2]->place<uint16_t>(stores + matrix)[element % 2];
            stores ? there[x] = here : here = there[x];
          }
        }
    });
  };
}

Action decode_memory(const Text& text) {
  if (text.has("matrix.sync")) return move_matrices(text.has("stmatrix"), text.has(".trans"));
  if (text.has("ld.shared::cluster.v4"))
    return [](In o) {
      const uint32_t from = in_block(o[0], o[1]);
      if (block_of(from).running == 0) fault("a block reads the memory of one that has ended");
      for (int i = 0; i < 4; ++i) memcpy(o.place<char>(2 + i), in_shared(from, 16) + 4 * i, 4);
    };
  if (text.has("st.shared::cluster.u16"))
    return [](In o) {
      const uint32_t to = in_block(o[0], o[1]);
      if (block_of(to).running == 0) fault("a block writes the memory of one that has ended");
      memcpy(in_shared(to, 2), o.place<char>(2), 2);
    };
  if (text.has("st.shared.v4"))
    return [](In o) {
      for (int i = 0; i < 4; ++i) memcpy(in_shared(o[0], 16) + 4 * i, o.place<char>(1 + i), 4);
    };
  if (text.has("ld.shared.v4"))
    return [](In o) {
      for (int i = 0; i < 4; ++i) memcpy(o.place<char>(i), in_shared(o[4], 16) + 4 * i, 4);
    };
  if (const int bytes = text.has(".u16") ? 2 : 4; text.has("ld.shared"))
    return [=](In o) { memcpy(o.place<char>(0), in_shared(o[1], bytes), bytes); };
  if (text.has("st.shared.u16"))
    return [](In o) { memcpy(in_shared(o[0], 2), o.place<char>(1), 2); };
  if (text.has("st.release.gpu.global.u64")) return [](In o) { **o.place<uint64_t*>(0) = o[1]; };
  if (text.has("red.release.gpu.global.add.u64"))
    return [](In o) { **o.place<uint64_t*>(0) += o[1]; };
  if (text.has("ld.acquire.gpu.global.u64"))
    return [](In o) { *o.place<uint64_t>(0) = **o.place<uint64_t*>(1); };
  if (text.has("ld.acquire.sys.global.u32"))
    return [](In o) { *o.place<uint32_t>(0) = **o.place<uint32_t*>(1); };
  if (text.has("red.global.add.v4.f32"))
    return [](In o) {
      for (int i = 0; i < 4; ++i) (*o.place<float*>(0))[i] += *o.place<float>(1 + i);
    };
  return nullptr;
}

Action decode_threads(const Text& text) {
  if (text.has("elect.sync"))
    return [](In o) { ballot(true), *o.place<uint32_t>(0) = thread->index % kLanes == 0; };
  if (text.has("globaltimer"))  // Each look at the clock takes 10 microseconds.
    return [](In o) {
      static uint64_t nanoseconds;
      *o.place<uint64_t>(0) = nanoseconds += 10000;
    };
  if (text.has("%smid")) return [](In o) { *o.place<uint32_t>(0) = blockIdx.x; };
  if (text.has("nanosleep")) return [](In) { give_way(); };
  if (text.has("barrier.cluster.arrive")) return [](In) { arrive_in_cluster(); };
  if (text.has("barrier.cluster.wait")) return [](In) { wait_for_cluster(); };
  if (const bool waits = text.has("bar.sync"); waits || text.has("bar.arrive"))
    return [=](In o) { thread->block->named_barriers[o[0]].join(o[1], waits); };
  return nullptr;
}

// The model has no caches, no weak ordering and no register file, and its grids never overlap.
Action decode_ignored(const Text& text) {
  for (const char* part : {"prefetch.tensor", "prefetch.global", "createpolicy", "fence.",
                           "setmaxnreg", "griddepcontrol"})
    if (text.has(part)) return [](In) {};
  return nullptr;
}

}  // namespace

const Instruction* decode(const char* ptx) {
  const Text text = {ptx};
  auto* const instruction = new Instruction;
  for (size_t at = 0; (at = text.find('%', at)) != text.npos;)
    instruction->order.push_back(atoi(&text[++at]));
  for (auto decoder : {decode_ignored, decode_arithmetic, decode_memory, decode_threads,
                       decode_copy, decode_wgmma})
    if ((instruction->action = decoder(text))) return instruction;
  fault("there is no model of `" + text + "`");
}

void run(const Instruction& instruction, std::initializer_list<Operand> operands) {
  instruction.action({operands.begin(), instruction.order});
}

}  // namespace model
