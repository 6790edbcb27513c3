// Turns what a host function returns, or throws, into a status.
#pragma once

#include <exception>
#include <type_traits>

#include "common/kernel.hpp"

namespace gemmery::existing {

// The results that mean success. existing_c.hpp.j2 writes these as numbers.
enum class Success { kAlways = 0, kZero = 1, kNonzero = 2, kNoMessage = 3, kNonnegative, kByType };

template <class Result>
constexpr Success usual_success() {
  if (std::is_same_v<Result, const char*>) return Success::kNoMessage;
  if (std::is_same_v<Result, bool> || std::is_pointer_v<Result>) return Success::kNonzero;
  return std::is_floating_point_v<Result> ? Success::kAlways : Success::kZero;
}

// The first overload that compiles is taken. They cover classes such as absl::Status, std::expected
// and std::error_code.
template <int kRank>
struct Rank : Rank<kRank - 1> {};
template <>
struct Rank<0> {};

template <class Result>
auto code_of(const Result& result, Rank<3>) -> decltype(long(!result.ok())) {
  return !result.ok();
}
template <class Result>
auto code_of(const Result& result, Rank<2>) -> decltype(long(!result.has_value())) {
  return !result.has_value();
}
template <class Result>
auto code_of(const Result& result, Rank<1>) -> decltype(result.category(), long(result.value())) {
  return result.value();
}
template <class Result>
long code_of(const Result& result, Rank<0>) {
  static_assert(!std::is_class_v<Result> && !std::is_union_v<Result>,
                "the entry returns a struct, in which an error would go unseen; if it never holds "
                "one, set `success: always`");
  if constexpr (std::is_floating_point_v<Result>)
    return result > 0 ? 1 : result == 0 ? 0 : -1;
  else if constexpr (std::is_scalar_v<Result>)
    return (long)result;
  else
    return 0;
}

inline Status check_code(long code, Success success) {
  if (success == Success::kNoMessage && code)
    return fail(GEMMERY_UNSUPPORTED, "status: the entry returned \"%.200s\"",
                reinterpret_cast<const char*>(code));
  const char* const wanted = success == Success::kZero && code              ? "zero"
                             : success == Success::kNonzero && !code        ? "nonzero"
                             : success == Success::kNonnegative && code < 0 ? "nonnegative"
                                                                            : nullptr;
  if (!wanted) return GEMMERY_OK;
  return fail(GEMMERY_UNSUPPORTED, "status: the entry returned %ld, and `success` is %s", code,
              wanted);
}

// `usual` is for a C entry, whose result has become a long.
template <Success kStated, class Function, class... Values>
Status status_of_call(Success usual, Function function, Values... values) {
  using Result = std::decay_t<decltype(function(values...))>;
#ifdef __cpp_exceptions
  try {
#endif
    if constexpr (std::is_void_v<Result> || kStated == Success::kAlways) {
      (void)function(values...);
      return GEMMERY_OK;
    } else {
      if (usual == Success::kByType) usual = usual_success<Result>();
      return check_code(code_of(function(values...), Rank<3>()),
                        kStated == Success::kByType ? usual : kStated);
    }
#ifdef __cpp_exceptions
  } catch (const std::exception& error) {
    const char* const text = error.what();
    const char* const trace = strstr(text, "\nException raised from");  // PyTorch appends one.
    return fail(GEMMERY_UNSUPPORTED, "status: the entry threw \"%.*s\"",
                int(smaller<size_t>(trace ? trace - text : strlen(text), 400)), text);
  } catch (...) {
    return fail(GEMMERY_UNSUPPORTED, "status: the entry threw an exception");
  }
#endif
}

}  // namespace gemmery::existing
