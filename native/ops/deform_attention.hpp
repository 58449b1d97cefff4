// deform_attention, as backends receive it.
#pragma once

#include "runtime/image.hpp"

namespace pyops {

struct AttentionLevel {
  int64_t height, width, first_pixel;
  int64_t first_point, points;  // among those of a row; there may be none
};

// What the two passes share. A *row* is one head of one query of one image, and rows are numbered
// in that order from the inside out. No count is 0.
//
// Kernels compute in the SumType of the value. Where that is float, pixels, heads * points,
// heads * channels and the size of pixel_stride are below kFloatLimit, and `queries` below 2^30.
struct Attention {
  static constexpr int64_t kFloatLimit = 1 << 24;

  int64_t batch, queries, heads, channels;
  int64_t pixels, points;        // of all levels
  const AttentionLevel* levels;  // on the host
  int64_t level_count;
  // (batch, pixels, heads, channels), with the channels side by side.
  Array value;
  int64_t batch_stride, pixel_stride, head_stride;
  // (rows, points, 2), aligned to a pair, and (rows, points). Each has the value's dtype or that of
  // its sums.
  Array locations, weights;
  bool discrete, softmax;

  PYOPS_INLINE int64_t rows() const { return batch * queries * heads; }
};

struct DeformAttention : Attention {
  Array output;  // (rows, channels), with the value's dtype
};

// At least one gradient is wanted. If `discrete`, that of the locations is not.
struct DeformAttentionBackward : Attention {
  Array grad_output;  // (rows, channels), with the value's dtype
  // Each has its argument's shape and dtype, but under `softmax` the last has that of the sums.
  Array grad_value, grad_locations, grad_weights;
  bool deterministic;
};

}  // namespace pyops
