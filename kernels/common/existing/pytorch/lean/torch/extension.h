// A stand-in for the header of this name, as all.h is.
#pragma once

#include <pybind11/pybind11.h>
#include <torch/all.h>
