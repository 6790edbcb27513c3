// Lends the caller's outputs to an extension that allocates its own, which saves a copy of each.
// A profiler's callback sees each new tensor, and swaps the memory of one that has the right size.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>

#include <vector>

#include "common/existing/pytorch/tensors.hpp"

namespace gemmery::existing {

class Loans {
 public:
  explicit Loans(const std::vector<Blob>& outputs) : outputs_(outputs), lent_(outputs.size()) {
    current_ = this;
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(nullptr, after_operator)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }
  Loans(const Loans&) = delete;

  // The extension may have kept a tensor, which must not outlive the caller's memory.
  ~Loans() {
    stop();
    for (size_t i = 0; i < lent_.size(); ++i) {
      try {
        recall(i);
      } catch (const std::exception&) {
        lent_[i].unsafeGetStorageImpl()->reset();
      }
    }
  }

  void stop() {
    if (std::exchange(current_, nullptr)) at::removeCallback(callback_);
  }

  // Moves whatever still lives in an output to memory of its own.
  void recall(size_t index) {
    if (is_in_use(index)) {
      const at::Tensor copy = outputs_[index].as<at::Tensor>().clone();
      lent_[index].set_data_ptr_noswap(std::move(copy.storage().mutable_data_ptr()));
    }
    lent_[index] = {};
  }

 private:
  bool is_in_use(size_t index) const {
    const c10::Storage& storage = lent_[index];
    return storage && storage.use_count() > 1 && storage.data() == outputs_[index].data;
  }

  void offer(const at::Tensor& tensor) {
#ifdef GEMMERY_GPU
    int device;
    if (GEMMERY_RUNTIME(GetDevice)(&device) || tensor.get_device() != device) return;
#else
    if (!tensor.is_cpu()) return;
#endif
    if (!tensor.has_storage() || !tensor.numel() || !tensor.is_contiguous()) return;
    for (size_t i = 0; i < lent_.size(); ++i) {
      const Blob& output = outputs_[i];
      if (is_in_use(i) || output.is_absent || int(tensor.scalar_type()) != output.dtype()) continue;
      if (tensor.numel() != output.extent[0] * output.stride[0]) continue;
      lent_[i] = tensor.storage();
      return lent_[i].set_data_ptr_noswap({output.data, tensor.device()});
    }
  }

  // Functions such as zeros and empty_like get their memory from one of these two.
  static void after_operator(const at::RecordFunction& call, at::ObserverContext*) {
    const bool allocates =
        !strcmp(call.name(), "aten::empty") || !strcmp(call.name(), "aten::empty_strided");
    if (current_ && allocates && call.outputs().size() == 1 && call.outputs()[0].isTensor())
      current_->offer(call.outputs()[0].toTensor());
  }

  static inline thread_local Loans* current_ = nullptr;
  const std::vector<Blob>& outputs_;
  std::vector<c10::Storage> lent_;
  at::CallbackHandle callback_;
};

}  // namespace gemmery::existing
