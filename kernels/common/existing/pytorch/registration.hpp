// Disables an extension's registration with PyTorch and Python. Many kernels of one source share a
// process, perhaps with the extension itself, and a name can be registered only once.
// This file follows the headers that define these macros.
#pragma once

#define GEMMERY_PASTED(a, b) a##b
#define GEMMERY_UNIQUE(a, b) GEMMERY_PASTED(a, b)

// A template that is never instantiated is quick to compile, but not every body is valid as one.
#ifdef GEMMERY_ALL_OF_PYTORCH
#define GEMMERY_NEVER_RUN(Registry, name) \
  [[maybe_unused]] static void GEMMERY_UNIQUE(gemmery_never_run_, __COUNTER__)(Registry & name)
#else
#define GEMMERY_NEVER_RUN(Registry, name) \
  template <class GemmeryRegistry>        \
  void GEMMERY_UNIQUE(gemmery_never_run_, __COUNTER__)(GemmeryRegistry & name)
#endif

#undef PYBIND11_MODULE
#define PYBIND11_MODULE(module, name, ...) GEMMERY_NEVER_RUN(::pybind11::module_, name)

#undef TORCH_LIBRARY
#undef TORCH_LIBRARY_FRAGMENT
#undef TORCH_LIBRARY_IMPL
#define TORCH_LIBRARY(space, name) GEMMERY_NEVER_RUN(::torch::Library, name)
#define TORCH_LIBRARY_FRAGMENT TORCH_LIBRARY
#define TORCH_LIBRARY_IMPL(space, key, name) TORCH_LIBRARY(space, name)

#undef STABLE_TORCH_LIBRARY
#undef STABLE_TORCH_LIBRARY_FRAGMENT
#undef STABLE_TORCH_LIBRARY_IMPL
#define STABLE_TORCH_LIBRARY(space, name) \
  GEMMERY_NEVER_RUN(::torch::stable::detail::StableLibrary, name)
#define STABLE_TORCH_LIBRARY_FRAGMENT STABLE_TORCH_LIBRARY
#define STABLE_TORCH_LIBRARY_IMPL(space, key, name) STABLE_TORCH_LIBRARY(space, name)

#ifdef GEMMERY_REGISTERS_OPERATORS  // the oldest way, through a static object
namespace c10 {
struct GemmeryNoOperators {
  template <class... Values>
  constexpr GemmeryNoOperators(const Values&...) {}
  template <class... Values>
  constexpr GemmeryNoOperators op(const Values&...) const {
    return {};
  }
  static auto options() { return RegisterOperators::options(); }
};
}  // namespace c10
namespace torch {
using c10::GemmeryNoOperators;
}
#define RegisterOperators GemmeryNoOperators
#endif
