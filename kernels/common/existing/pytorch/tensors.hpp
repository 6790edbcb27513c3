// Presents Gemmery's operands as PyTorch's tensors. It uses only PyTorch's C interface, which
// serves both at::Tensor and the stable ABI's tensor.
#pragma once

#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <memory>
#include <stdexcept>

#include "common/existing/calling.hpp"
#ifdef GEMMERY_GPU
#include "common/gpu/device.hpp"
#endif

namespace gemmery::existing {

template <class T, class = void>
constexpr bool kIsTensor = false;
template <class T>
constexpr bool kIsTensor<T, std::void_t<decltype(std::declval<T&>().is_contiguous())>> = true;

template <class T, class = void>
constexpr bool kIsOptionalTensor = false;
template <class T>
constexpr bool kIsOptionalTensor<T, std::void_t<decltype(std::declval<T&>().has_value())>> =
    kIsTensor<typename T::value_type>;

template <class Tensor>
constexpr bool kIsStable = std::is_constructible_v<Tensor, AtenTensorHandle>;

// A handle is the address of an at::Tensor.
template <class Tensor>
AtenTensorHandle handle_of(const Tensor& tensor) {
  if constexpr (kIsStable<Tensor>)
    return tensor.get();
  else
    return reinterpret_cast<AtenTensorHandle>(const_cast<Tensor*>(&tensor));
}

inline void check_pytorch(AOTITorchError error, const char* failure) {
  if (error) throw std::runtime_error(failure);
}

// An operand's memory, which converts to a tensor, an optional tensor or a pointer.
struct Blob : Convertible {
  const char* name;
  void* data;
  int32_t (*dtype)();
  bool is_absent;
  int rank;
  int64_t extent[GEMMERY_MAX_DECLARED_RANK], stride[GEMMERY_MAX_DECLARED_RANK];

  using Handle = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

  Handle wrapped() const {
    int32_t kind = aoti_torch_device_type_cpu();
    int device = 0;
#ifdef GEMMERY_GPU
    kind = aoti_torch_device_type_cuda();
    check_pytorch(GEMMERY_RUNTIME(GetDevice)(&device), "there is no current device");
#endif
    AtenTensorHandle handle;
    check_pytorch(aoti_torch_create_tensor_from_blob(data, rank, extent, stride, 0, dtype(), kind,
                                                     device, &handle),
                  "PyTorch cannot make a tensor of an operand");
    return {handle, aoti_torch_delete_tensor_object};
  }

  template <class Parameter>
  Parameter as() const {
    if constexpr (std::is_pointer_v<Parameter>) {
      return (Parameter)data;
    } else if constexpr (kIsOptionalTensor<Parameter>) {
      return is_absent ? Parameter() : Parameter(as<typename Parameter::value_type>());
    } else if constexpr (!kIsTensor<Parameter>) {
      return {};
    } else if constexpr (kIsStable<Parameter>) {
      return is_absent ? Parameter() : Parameter(wrapped().release());
    } else {
      return is_absent ? Parameter() : std::move(*reinterpret_cast<Parameter*>(wrapped().get()));
    }
  }
};

// A dense tensor in scratch memory.
template <int kRank>
Blob blob(const char* name, void* data, int32_t (*dtype)(), const int64_t (&shape)[kRank]) {
  Blob result = {{}, name, data, dtype, false, kRank};
  int64_t stride = 1;
  for (int axis = kRank - 1; axis >= 0; stride *= larger<int64_t>(shape[axis--], 1))
    result.extent[axis] = shape[axis], result.stride[axis] = stride;
  return result;
}

// A matrix of a GEMM.
inline Blob blob(const char* name, void* data, int32_t (*dtype)(), const int64_t (&shape)[2],
                 const int64_t (&strides)[2]) {
  return {{}, name, data, dtype, false, 2, {shape[0], shape[1]}, {strides[0], strides[1]}};
}

template <class Element, int kRank, bool kIsWritten>
Blob blob(const char* name, const Strided<Element, kRank, kIsWritten>& tensor, int32_t (*dtype)(),
          bool is_optional) {
  Blob result = blob(name, address_of(tensor.data), dtype, tensor.extent);
  for (int axis = 0; axis < kRank && !tensor.empty(); ++axis)
    result.stride[axis] = stride_of(tensor, axis);
  result.is_absent = is_optional && !tensor.is_given();
  return result;
}

template <class Parameter, class Element>
constexpr Match match_blob() {
  if constexpr (kIsTensor<Parameter> || kIsOptionalTensor<Parameter>)
    return Match::kSame;
  else
    return match_tensor<Parameter, Element>();
}

}  // namespace gemmery::existing
