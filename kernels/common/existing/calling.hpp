// Calls a function that knows nothing of Gemmery, and declines what such a function cannot take.
#pragma once

#include <math.h>

#include <type_traits>

#include "common/existing/results.hpp"
#include "common/existing/types.hpp"
#include "common/options.hpp"
#include "common/tensors.hpp"

namespace gemmery::existing {

template <class Arguments>
struct Request {
  const Arguments& arguments;
  const Call& call;
  Plan* plan;  // null asks for a run
};

// The Implementation for a declared operation, which reads and checks its calls itself.
template <class Arguments, Status (*kEnter)(const Request<Arguments>&)>
struct Declared {
  static Status plan(const Arguments& a, const Call& call, Plan& plan) {
    return kEnter({a, call, &plan});
  }
  static Status run(const Arguments& a, const Call& call) { return kEnter({a, call, nullptr}); }
};

template <class Arguments, Status (*kEnter)(const Request<Arguments>&)>
using Known = Checked<Arguments, Declared<Arguments, kEnter>>;

inline void* address_of(const void* data) { return const_cast<void*>(data); }

inline Status restrict_to(bool holds, const char* restriction) {
  if (holds) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "restriction: this kernel needs %s", restriction);
}

inline Status check_alignment(const void* data, const char* name, int bytes) {
  if (reinterpret_cast<uintptr_t>(data) % bytes == 0) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "alignment: %s must start at a multiple of %d bytes", name,
              bytes);
}

inline Status check_dense(bool is_dense, const char* name) {
  if (is_dense) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "strides: %s has gaps, and this kernel takes no strides", name);
}

// The stride that an axis would have with no gap after the axis within it. An axis of one element
// has no stride of its own, so it is given this one.
template <class Element, int kRank, bool kIsWritten>
int64_t packed_stride(const Strided<Element, kRank, kIsWritten>& tensor, int axis) {
  int64_t stride = 1;
  for (int inner = kRank - 1; inner > axis; --inner)
    if (tensor.extent[inner] > 1) stride = tensor.extent[inner] * tensor.stride[inner];
  return stride;
}

template <class Tensor>
int64_t stride_of(const Tensor& tensor, int axis) {
  return tensor.extent[axis] > 1 ? tensor.stride[axis] : packed_stride(tensor, axis);
}

// `strided_axes` has a bit for each axis whose stride the entry takes. Only those may have gaps.
template <class Element, int kRank, bool kIsWritten>
Status check_tensor(const Strided<Element, kRank, kIsWritten>& tensor, const char* name,
                    int alignment, unsigned strided_axes) {
  GEMMERY_TRY(check_dense(strided_axes || tensor.is_dense(), name));
  for (int axis = 0; axis < kRank && !tensor.empty(); ++axis) {
    if (stride_of(tensor, axis) == packed_stride(tensor, axis)) continue;
    if (!(strided_axes >> axis & 1))
      return fail(GEMMERY_UNSUPPORTED,
                  "strides: %s has gaps along axis %d, whose stride this kernel does not take",
                  name, axis);
    GEMMERY_TRY(check_alignment(tensor.data + tensor.stride[axis], "each line", alignment));
  }
  return check_alignment(tensor.data, name, alignment);
}

// An array of the source's own, such as a __constant__ one.
struct Symbol {
  void* address;
  int64_t bytes;
};

inline Status check_room(Symbol symbol, int64_t bytes, const char* name) {
  if (bytes <= symbol.bytes) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "constant: %s has %ld bytes, and this call needs %ld", name,
              symbol.bytes, bytes);
}

// The base of the values that convert themselves, through `as<Parameter>()`.
struct Convertible {};

// A null pointer, an empty std::optional or an undefined tensor.
struct Absent : Convertible {
  template <class Parameter>
  Parameter as() const {
    return Parameter();
  }
};

struct Text : Convertible {
  const char* text;

  template <class Parameter>
  Parameter as() const {
    return Parameter(text);
  }
};

// A list, for a parameter such as std::vector<int64_t> or at::IntArrayRef.
template <int kCount>
struct Integers : Convertible {
  int64_t values[larger(kCount, 1)];

  template <class Parameter>
  Parameter as() const {
    return Parameter(values, values + kCount);
  }
};

// The generated header has already refused, by the argument's name, any that does not convert.
template <class Parameter, class Value>
Parameter convert(const Value& value) {
  if constexpr (std::is_base_of_v<Convertible, Value>)
    return value.template as<Parameter>();
  else if constexpr (std::is_null_pointer_v<Value>)
    return {};
  else if constexpr (std::is_pointer_v<Parameter> == std::is_pointer_v<Value>)
    return (Parameter)value;
  else
    return {};
}

template <class Parameter, class Value>
Status check_number(Value value, const char* name) {
  if constexpr (std::is_enum_v<Parameter>) {
    return check_number<std::underlying_type_t<Parameter>>(value, name);
  } else if constexpr (std::is_integral_v<Parameter> && std::is_integral_v<Value>) {
    if (__int128(Parameter(value)) != __int128(value))
      return fail(GEMMERY_UNSUPPORTED, "extent: %s does not fit the type that the entry takes",
                  name);
  }
  return GEMMERY_OK;
}

// Gives each value to `function` as the type that the entry has in its place.
template <class Result, class... Parameters, class Function, class... Values>
Status with_converted(Result (*)(Parameters...), Function function, Values... values) {
  constexpr bool kAgree = sizeof...(Parameters) == sizeof...(Values);
  static_assert(kAgree, "kernel.arguments lists more or fewer than the entry takes");
  if constexpr (kAgree)
    return function(convert<std::decay_t<Parameters>>(values)...);
  else
    return GEMMERY_INVALID;
}

// An entry on the host, with the results that mean success.
template <Success kStated, class Entry>
struct HostFunction {
  Entry entry;
  Success usual;

  template <class... Values>
  Status operator()(Values... values) const {
    const auto function = [this](auto... converted) {
      return status_of_call<kStated>(usual, entry, converted...);
    };
    return with_converted(entry, function, values...);
  }
};

// Partial results lie as (outer, parts, inner), and become (outer, inner).
struct Partials {
  int64_t outer, parts, inner;

  GEMMERY_HOST_DEVICE int64_t index(int64_t result, int64_t part) const {
    return (result / inner * parts + part) * inner + result % inner;
  }
};

template <class T>
using Wide = Either<std::is_integral_v<T>, int64_t, double>;

// Every reduction keeps a NaN, so that a partial result that was never written shows.
struct Sum {
  template <class T>
  static GEMMERY_HOST_DEVICE T of(T a, T b) {
    return a + b;
  }
};
struct Min {
  template <class T>
  static GEMMERY_HOST_DEVICE T of(T a, T b) {
    return a < b || a != a ? a : b;
  }
};
struct Max {
  template <class T>
  static GEMMERY_HOST_DEVICE T of(T a, T b) {
    return a > b || a != a ? a : b;
  }
};

// Reduces the parts `first`, `first + step` and so on. With no parts, the result is 0.
template <class Reduction, class T>
GEMMERY_HOST_DEVICE Wide<T> reduce_parts(const T* from, Partials shape, int64_t result,
                                         int64_t first, int64_t step) {
  Wide<T> value = first < shape.parts ? from[shape.index(result, first)] : 0;
  for (int64_t part = first + step; part < shape.parts; part += step)
    value = Reduction::of(value, Wide<T>(from[shape.index(result, part)]));
  return value;
}

}  // namespace gemmery::existing
