// A stand-in for the header of all operators. The generated header includes those that are named.
#pragma once

#include <ATen/DeviceGuard.h>
#include <ATen/TensorUtils.h>
#include <ATen/core/Tensor.h>
