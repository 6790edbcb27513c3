// Just enough of pybind11 for a usual module's body to parse, with no need for Python's headers.
// If a source needs more, the build compiles it again without this folder.
#pragma once

#include <cstddef>

namespace pybind11 {

struct arg {
  explicit arg(const char*);
  template <class T>
  arg& operator=(T&&);
  arg& noconvert(bool = true);
  arg& none(bool = true);
};
struct none {};
struct kw_only {};
template <class...>
struct call_guard {};
struct gil_scoped_release {};  // Gemmery calls a kernel without the lock.

inline namespace literals {
arg operator""_a(const char*, std::size_t);
}

}  // namespace pybind11

namespace py = pybind11;
