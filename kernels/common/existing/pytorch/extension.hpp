// Calls a PyTorch extension's function, and puts the tensors that it returns in the outputs.
#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "common/existing/pytorch/tensors.hpp"
#ifdef GEMMERY_GPU
#include "common/existing/gpu.hpp"
#include "common/existing/pytorch/streams.hpp"
#else
#include "common/existing/host.hpp"
#endif

namespace gemmery::existing {

// Takes the place of Loans where nothing is returned, or the stable ABI has no way to lend.
struct NoLoans {
  explicit NoLoans(const std::vector<Blob>&) {}
  void stop() {}
  void recall(size_t) {}
};

template <class T, class = void>
constexpr bool kIsTuple = false;
template <class T>
constexpr bool kIsTuple<T, std::void_t<decltype(std::tuple_size<T>::value)>> = true;

template <class T>
constexpr bool kIsVector = false;
template <class T>
constexpr bool kIsVector<std::vector<T>> = true;

template <class T>
constexpr bool kMayHoldTensors =
    kIsTensor<T> || kIsOptionalTensor<T> || kIsTuple<T> || kIsVector<T>;

// Visits the defined tensors of a result, in order.
template <class Result, class Visit>
void for_each_tensor(const Result& result, Visit visit) {
  if constexpr (kIsTensor<Result>) {
    if (result.defined()) visit(result);
  } else if constexpr (kIsOptionalTensor<Result>) {
    if (result) for_each_tensor(*result, visit);
  } else if constexpr (kIsTuple<Result>) {
    std::apply([&](const auto&... each) { (for_each_tensor(each, visit), ...); }, result);
  } else if constexpr (kIsVector<Result>) {
    for (const auto& each : result) for_each_tensor(each, visit);
  }
}

inline std::string shape_text(const int64_t* extents, int rank) {
  std::string text;
  for (int axis = 0; axis < rank; ++axis)
    text += (axis ? ", " : "") + std::to_string(extents[axis]);
  return "(" + text + ")";
}

inline Status check_returned(AtenTensorHandle tensor, int rank, const Blob& output) {
  int32_t dtype;
  int64_t* extents;
  check_pytorch(aoti_torch_get_dtype(tensor, &dtype) || aoti_torch_get_sizes(tensor, &extents),
                "PyTorch cannot describe a result");
  if (dtype != output.dtype())
    return fail(GEMMERY_UNSUPPORTED, "status: the entry returned %s with another dtype",
                output.name);
  const bool is_number = rank == 0 && output.rank == 1 && output.extent[0] == 1;
  if (is_number || (rank == output.rank && !memcmp(extents, output.extent, rank * sizeof *extents)))
    return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "status: the entry returned %s as %s, not %s", output.name,
              shape_text(extents, rank).c_str(), shape_text(output.extent, output.rank).c_str());
}

// Tensors beyond the listed outputs are dropped.
template <class Lender, class Result>
Status deliver(const Result& result, const std::vector<Blob>& outputs, Lender& loans) {
  loans.stop();
  std::vector<AtenTensorHandle> copied;  // null for a tensor that is in its place already
  Status status = GEMMERY_OK;
  for_each_tensor(result, [&](const auto& tensor) {
    if (status || copied.size() == outputs.size()) return;
    const Blob& output = outputs[copied.size()];
    status = check_returned(handle_of(tensor), tensor.dim(), output);
    const bool is_in_place = tensor.data_ptr() == output.data && tensor.is_contiguous();
    copied.push_back(is_in_place ? nullptr : handle_of(tensor));
  });
  GEMMERY_TRY(status);
  if (copied.size() < outputs.size())
    return fail(GEMMERY_UNSUPPORTED, "status: the entry returned no tensor for %s",
                outputs[copied.size()].name);
  for (size_t i = 0; i < copied.size(); ++i)
    if (copied[i]) loans.recall(i);
  for (size_t i = 0; i < copied.size(); ++i)
    if (copied[i])
      check_pytorch(aoti_torch_copy_(outputs[i].wrapped().get(), copied[i], false),
                    "PyTorch cannot copy a result");
  return GEMMERY_OK;
}

template <Success kStated, class Lender, bool kReturns, class Result, class... Parameters,
          class... Values>
Status call_extension(Result (*entry)(Parameters...), [[maybe_unused]] void* stream,
                      const std::vector<Blob>& outputs, Values... values) {
  constexpr bool kAgree = sizeof...(Parameters) == sizeof...(Values);
  constexpr bool kHoldsTensors = kMayHoldTensors<std::decay_t<Result>>;
  static_assert(kAgree,
                "kernel.arguments lists more or fewer than the entry takes; an output that it "
                "returns needs `role: return`");
  static_assert(kHoldsTensors || !kReturns,
                "an argument has `role: return`, and the entry returns no tensor");
  Status delivered = GEMMERY_OK;
  if constexpr (kAgree) {
    const auto function = [&] {
#ifdef GEMMERY_GPU
      const OnStream on_stream(stream);
#endif
      std::tuple<std::decay_t<Parameters>...> converted(
          convert<std::decay_t<Parameters>>(values)...);
      if constexpr (kHoldsTensors) {
        Lender loans(outputs);
        delivered = deliver(std::apply(entry, converted), outputs, loans);
      } else {
        return std::apply(entry, converted);
      }
    };
    GEMMERY_TRY(call([&] { return status_of_call<kStated>(Success::kByType, function); }));
  }
  return delivered;
}

}  // namespace gemmery::existing
