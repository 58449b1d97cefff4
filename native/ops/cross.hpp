// cross, as backends receive it.
//
// All operands have one dtype: floating, complex, int32 or int64. Halves are multiplied in float,
// and integers wrap. No product is fused into the difference, so that a x a is exactly 0.
#pragma once

#include "runtime/image.hpp"

namespace pyops {

// outer * inner vectors. Strides count elements, and those of arguments may be anything, such as 0
// for one that is broadcast. Results are dense, as (outer, 3, inner).
struct Vectors : Array {
  int64_t outer_stride = 0, component_stride = 0, inner_stride = 0;

  // With an `inner` of 1, that means interleaved components.
  PYOPS_INLINE bool dense(int64_t inner) const {
    return outer_stride == 3 * inner && component_stride == inner && inner_stride == 1;
  }
};

struct Cross {
  int64_t outer, inner;
  Vectors x, y, output;
};

// grad_x = conj(y) x grad_output and grad_y = grad_output x conj(x). One of them may be unwanted.
struct CrossBackward {
  int64_t outer, inner;
  Vectors grad_output, x, y, grad_x, grad_y;
};

}  // namespace pyops
