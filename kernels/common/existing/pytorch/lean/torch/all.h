// The part of PyTorch's header that kernels use, which compiles in a fraction of the time. If a
// source needs more, the build compiles it again without this folder.
#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/grad_mode.h>
#include <torch/cuda.h>
#include <torch/types.h>
#include <torch/version.h>

#include <cassert>
#include <iostream>

namespace torch {
using at::get_num_threads;
using at::NoGradGuard;
}  // namespace torch
