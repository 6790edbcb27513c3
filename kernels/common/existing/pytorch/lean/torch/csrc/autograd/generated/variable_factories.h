// A stand-in for the header of this name. Without it, torch::empty and the like are those of ATen,
// which differ only for a tensor that requires a gradient.
#pragma once
