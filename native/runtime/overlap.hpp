// Whether strided tensors share memory. Both answer yes when a layout is too tangled to tell.
#pragma once

#include "runtime/tensor.hpp"

namespace pyops {

// Exact for views that merely interleave, such as two channel slices of one batch.
bool overlap(const Tensor& a, const Tensor& b);

// Whether two elements of the tensor lie at one address, as in a broadcast.
bool overlaps_itself(const Tensor& tensor);

}  // namespace pyops
