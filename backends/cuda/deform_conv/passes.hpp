// The passes of deformable convolution. dispatch.cpp chooses among them.
#pragma once

#include "cuda/deform_conv/plan.hpp"

namespace pyops::cuda::deform {

// A layer, its plan, and its input in the form that the tiled kernels read.
struct TiledLayer {
  const Plan& plan;
  const void* image;  // channels-last with padded segments; null if the pass samples nothing
  int64_t image_stride, pixel_stride;
};

void tiled_forward(const Context&, const DeformConv&, const TiledLayer&);
// The input's gradient goes to `sums`: float32, dense, channels-last with padded segments.
void tiled_data_gradients(const Context&, const DeformConvBackward&, const TiledLayer&,
                          float* sums);
void tiled_weight_gradient(const Context&, const DeformConvBackward&, const TiledLayer&);

void direct_forward(const Context&, const DeformConv&);
// The input's gradient goes to `sums`: in the type of the sums, and laid out as grad_input.
void direct_data_gradients(const Context&, const DeformConvBackward&, void* sums);
void direct_weight_gradient(const Context&, const DeformConvBackward&);

void bias_gradient(const Context&, const DeformConvBackward&);

// Adds up `parts` consecutive arrays of `count` sums, always in the same order.
void add_parts(const Context&, Array sums, int64_t parts, int64_t count, Array total);

}  // namespace pyops::cuda::deform
