// A stand-in for the header of this name, as pybind11.h is.
#pragma once

#include <pybind11/pybind11.h>
