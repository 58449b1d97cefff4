// deform_conv2d and deform_conv3d, as backends receive them.
//
// A column value is mask * sample, where the sample is a linear Point of sampling.hpp with no fill:
// the coordinate is the offset, and the origin is Window::position. An undefined point samples NaN.
#pragma once

#include "ops/sampling.hpp"
#include "ops/window.hpp"
#include "runtime/image.hpp"

namespace pyops {

// What the two passes share. Taps are numbered in the weight's order, with x fastest.
struct DeformLayer {
  int dims;
  Image input;  // linear, floating
  // (batch, offset_groups, taps, dims, points), with a tap's offsets in the order dz, dy, dx: the
  // reverse of the axes. Its dtype is the input's, or `coordinate`.
  Array offset;
  Array mask;    // optional: (batch, offset_groups, taps, points), with the input's dtype
  Array weight;  // (filters, channels / groups, taps), with the input's dtype
  Window window[3];
  int64_t size[3];  // of the output
  int64_t filters, groups, offset_groups;
  DType coordinate;     // chosen as for grid_sample, with the same promise about 32-bit offsets
  int64_t im2col_step;  // 0 lets the backend choose; it may exceed the batch
  bool allow_tf32;

  PYOPS_INLINE int64_t points() const { return size[0] * size[1] * size[2]; }
  PYOPS_INLINE int64_t taps() const {
    return window[0].kernel * window[1].kernel * window[2].kernel;
  }
};

struct DeformConv : DeformLayer {
  Array bias;    // optional, with the input's dtype
  Image output;  // channels-last if the input is and there are several filters and points
};

// At least one gradient is wanted.
struct DeformConvBackward : DeformLayer {
  Image grad_output;             // flat, in either layout, with the input's dtype
  Image grad_input;              // channels-last if the input is
  Array grad_offset, grad_mask;  // with the offset's dtype; with the mask's or that of the sums
  Array grad_weight, grad_bias;  // in the type of the sums: float32, or float64
  bool deterministic;
};

}  // namespace pyops
