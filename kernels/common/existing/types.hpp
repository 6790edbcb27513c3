// Whether the types of an entry's parameters suit the dtypes that its sweep declares.
#pragma once

#include <cstddef>
#include <type_traits>
#include <utility>

#include "common/elements.hpp"

namespace gemmery::existing {

// A view, such as float4* or packed bits, is right in some kernels, so verification decides.
enum class Match { kWrong, kView, kSame };

// Placeholders for the types of a C source, whose structs and typedefs C++ cannot look into.
struct Opaque;
struct Half {
  Half(float);
};
struct Bfloat {
  Bfloat(float);
};

template <class T, class = void>
constexpr bool kIsComplete = false;
template <class T>
constexpr bool kIsComplete<T, std::void_t<decltype(sizeof(std::declval<T&>()))>> = true;

// Every library has its own class for the 16-bit and 8-bit floats, so their names tell them apart.
template <class T>
constexpr bool is_named(const char* word) {
  for (const char* at = __PRETTY_FUNCTION__; *at; ++at) {
    int length = 0;
    while (word[length] && (at[length] | ' ') == word[length]) ++length;
    if (!word[length]) return true;
  }
  return false;
}

template <class T, class Element>
constexpr Match match_element();

// An aggregate takes as many of these as it has members, counting those of its arrays and structs.
template <class Element>
struct Member {
  template <class T>
  static constexpr bool suits() {
    if constexpr (std::is_aggregate_v<T>)
      return false;
    else if constexpr (std::is_void_v<Element>)
      return true;
    else
      return match_element<T, Element>() != Match::kWrong;
  }

  template <class T, std::enable_if_t<suits<T>(), int> = 0>
  operator T() const;
};

template <class Aggregate, class Value, size_t... kIndices>
constexpr auto takes(std::index_sequence<kIndices...>)
    -> decltype(void(Aggregate{Either<kIndices == 0, Value, Value>()...}), true) {
  return true;
}
template <class Aggregate, class Value>
constexpr bool takes(...) {
  return false;
}

template <class Aggregate, class Element, size_t... kCounts>
constexpr bool first_members_suit(std::index_sequence<kCounts...>) {
  return ((takes<Aggregate, Member<void>>(std::make_index_sequence<kCounts + 1>()) ==
           takes<Aggregate, Member<Element>>(std::make_index_sequence<kCounts + 1>())) &&
          ...);
}

template <class T, class Element>
constexpr Match match_integer() {
  constexpr size_t kBytes = sizeof(typename Element::Bits);
  constexpr gemmery_dtype kDtype = Element::kDtype;
  constexpr bool kIsWideFloat = kDtype == GEMMERY_FP32 || kDtype == GEMMERY_FP64;
  if (sizeof(T) == 1) {
    if (kDtype == GEMMERY_BOOL) return Match::kSame;
    if (kBytes > 1)
      return std::is_same_v<T, bool> || std::is_same_v<T, signed char> ? Match::kWrong
                                                                       : Match::kView;
    return std::is_signed_v<T> == (kDtype == GEMMERY_INT8) ? Match::kSame : Match::kView;
  }
  if (sizeof(T) < kBytes) return Match::kWrong;
  if (kIsWideFloat) return std::is_unsigned_v<T> ? Match::kView : Match::kWrong;
  if (sizeof(T) > kBytes) return kDtype == GEMMERY_INT32 ? Match::kWrong : Match::kView;
  return Match::kSame;
}

template <class T, class Element>
constexpr Match match_element() {
  constexpr gemmery_dtype kDtype = Element::kDtype;
  if constexpr (std::is_void_v<T>) {
    return Match::kView;
  } else if constexpr (!kIsComplete<T>) {
    return is_named<T>("stream") ? Match::kWrong : Match::kView;
  } else if constexpr (std::is_enum_v<T>) {
    return match_integer<std::underlying_type_t<T>, Element>();
  } else if constexpr (std::is_integral_v<T>) {
    return match_integer<T, Element>();
  } else if constexpr (std::is_pointer_v<T>) {
    return Match::kWrong;
  } else if constexpr (std::is_floating_point_v<T> && sizeof(T) > 2) {
    return std::is_same_v<T, typename Element::Bits> ? Match::kSame : Match::kWrong;
  } else {
    if (sizeof(T) <= 4) {
      const bool is_bf16 = is_named<T>("bfloat") || is_named<T>("bf16");
      if (is_bf16 || is_named<T>("half") || is_named<T>("float16") || is_named<T>("fp16"))
        return kDtype == (is_bf16 ? GEMMERY_BF16 : GEMMERY_FP16)     ? Match::kSame
               : kDtype == GEMMERY_INT16 || kDtype == GEMMERY_UINT16 ? Match::kView
                                                                     : Match::kWrong;
      if (const bool is_e4m3 = is_named<T>("e4m3"); is_e4m3 || is_named<T>("e5m2"))
        return kDtype == (is_e4m3 ? GEMMERY_E4M3 : GEMMERY_E5M2) ||
                       kDtype == (is_e4m3 ? GEMMERY_E4M3FNUZ : GEMMERY_E5M2FNUZ)
                   ? Match::kSame
               : kDtype == GEMMERY_UINT8 ? Match::kView
                                         : Match::kWrong;
    }
    // A uint8 tensor holds any struct's bytes, and a 16-byte vector moves any dtype's bits.
    if constexpr (std::is_class_v<T> && std::is_aggregate_v<T> && alignof(T) < 16 &&
                  kDtype != GEMMERY_UINT8)
      if (!first_members_suit<T, Element>(std::make_index_sequence<8>())) return Match::kWrong;
    return Match::kView;
  }
}

// The checks below get void as the parameter where the counts differ, which has its own message.
template <class Parameter, class Element>
constexpr Match match_tensor() {
  using Pointee = std::remove_cv_t<std::remove_all_extents_t<std::remove_pointer_t<Parameter>>>;
  if constexpr (std::is_pointer_v<Parameter>)
    return match_element<Pointee, Element>();
  else
    return std::is_void_v<Parameter> ? Match::kSame : Match::kWrong;
}

// Scratch memory is often counted in bytes, whatever it holds.
template <class Parameter, class Element>
constexpr Match match_workspace() {
  const Match match = match_tensor<Parameter, Element>();
  return match == Match::kWrong && std::is_pointer_v<Parameter> ? Match::kView : match;
}

// A class that can hold any number, such as at::Scalar or std::optional<double>.
template <class T, class = void>
constexpr bool kIsWideClass = false;
template <class T>
constexpr bool kIsWideClass<T, std::enable_if_t<std::is_class_v<T>>> = sizeof(T) > sizeof(double);

template <class Parameter, class Value>
constexpr Match match_number() {
  constexpr bool kTakesInteger = std::is_integral_v<Parameter> || std::is_enum_v<Parameter>;
  if (std::is_void_v<Parameter> || std::is_same_v<Parameter, Value>) return Match::kSame;
  if (kTakesInteger) return std::is_integral_v<Value> ? Match::kSame : Match::kWrong;
  if (std::is_same_v<Value, double>)
    if (!std::is_same_v<Parameter, long double> && !kIsWideClass<Parameter>) return Match::kWrong;
  if (!std::is_constructible_v<Parameter, Value>) return Match::kWrong;
  return std::is_same_v<Value, double> || kIsWideClass<Parameter> ? Match::kSame : Match::kView;
}

template <class Parameter, class... Values>
constexpr Match match_made_of() {
  return std::is_void_v<Parameter> || std::is_constructible_v<Parameter, Values...> ? Match::kSame
                                                                                    : Match::kWrong;
}

template <class Parameter>
constexpr Match match_none() {
  return std::is_arithmetic_v<Parameter> ? Match::kWrong : match_made_of<Parameter>();
}

template <class Parameter>
constexpr Match match_text() {
  return std::is_arithmetic_v<Parameter> ? Match::kWrong : match_made_of<Parameter, const char*>();
}

template <class Parameter>
constexpr Match match_list() {
  return match_made_of<Parameter, const int64_t*, const int64_t*>();
}

template <class Parameter>
constexpr Match match_stream() {
  using Pointee = std::remove_cv_t<std::remove_pointer_t<Parameter>>;
  const bool is_handle = std::is_pointer_v<Parameter> && !kIsComplete<Pointee>;
  return is_handle || std::is_void_v<Parameter> ? Match::kSame : Match::kWrong;
}

template <int kIndex, class First, class... Rest>
struct Nth : Nth<kIndex - 1, Rest...> {};
template <class First, class... Rest>
struct Nth<0, First, Rest...> {
  using Type = First;
};

template <int kIndex, int kCount, class Result, class... Parameters>
Either<sizeof...(Parameters) == kCount, Nth<kIndex, std::decay_t<Parameters>...>, Nth<0, void>>*
    parameter_of(Result (*)(Parameters...));

// The type of a function's parameter, or void if the function does not have `kCount` of them.
template <class Function, int kIndex, int kCount>
using ParameterOf =
    typename std::remove_pointer_t<decltype(parameter_of<kIndex, kCount>(Function()))>::Type;

// Leaves a text in the library, which the build shows if the kernel turns out to be wrong.
template <Match kMatch>
__attribute__((always_inline)) inline void note_view([[maybe_unused]] const char* text) {
  if constexpr (kMatch == Match::kView) asm volatile("" : : "r"(text));
}

}  // namespace gemmery::existing
