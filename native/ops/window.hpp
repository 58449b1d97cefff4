// A sliding window along one axis, for convolution and pooling.
#pragma once

#include "runtime/portable.hpp"

namespace pyops {

// Each is below 2^31. The defaults describe the z axis of a 2-D operator.
struct Window {
  int64_t kernel = 1, stride = 1, padding = 0, dilation = 1;

  // The input position of a tap of an output's window. It may lie outside the input.
  PYOPS_INLINE int64_t position(int64_t output, int64_t tap) const {
    return output * stride - padding + tap * dilation;
  }
  PYOPS_INLINE int64_t span() const { return (kernel - 1) * dilation + 1; }
};

}  // namespace pyops
