// A resize of floating images with two taps on every axis, for which CUDA has kernels of its own.
#pragma once

#include "ops/resize.hpp"

namespace pyops {

struct Upsample : Resize {};
struct UpsampleBackward : ResizeBackward {};

}  // namespace pyops
