// A stand-in for the header of this name, as all.h is.
#pragma once

#include <torch/all.h>
