// cross, as backends receive it.
//
// All operands have one dtype: floating, complex, int32 or int64. Halves are multiplied in float,
// and integers wrap. No product is fused into the difference, so that a x a is exactly 0.
#pragma once

#include "runtime/image.hpp"

namespace pyops {

// A side of the components that one stride does not describe, as where an argument is broadcast
// along some of its axes. Index i lies at (i % period) * the side's stride + (i / period) * stride.
struct Fold {
  int64_t period = 0, stride = 0;  // A period of 0 stands for none.
};

// outer * inner vectors. Strides count elements, and those of arguments may be anything, such as 0
// for one that is broadcast. Results are dense, as (outer, 3, inner).
struct Vectors : Array {
  int64_t outer_stride = 0, component_stride = 0, inner_stride = 0;
  Fold outer_fold, inner_fold;  // only in arguments, and only for CUDA

  PYOPS_INLINE bool is_folded() const { return outer_fold.period || inner_fold.period; }

  // With an `inner` of 1, that means interleaved components.
  PYOPS_INLINE bool dense(int64_t inner) const {
    return outer_stride == 3 * inner && component_stride == inner && inner_stride == 1 &&
           !is_folded();
  }
};

struct Cross {
  int64_t outer, inner;
  Vectors x, y, output;
};

// grad_x = conj(y) x grad_output and grad_y = grad_output x conj(x). One of them may be unwanted.
// For CUDA, a gradient of halves may be float.
struct CrossBackward {
  int64_t outer, inner;
  Vectors grad_output, x, y, grad_x, grad_y;
};

}  // namespace pyops
