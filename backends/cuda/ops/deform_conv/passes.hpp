// The passes of deformable convolution. dispatch.cpp chooses among them.
#pragma once

#include "cuda/ops/deform_conv/plan.hpp"

namespace pyops::cuda::deform {

// Fills the buffers that the tiled kernels read, and clears those that they add to.
// `upstream` is null in the forward pass.
void pack(const Context&, const DeformLayer&, const Image& upstream, const Plan&, const Buffers&);

void tiled_forward(const Context&, const DeformConv&, const Plan&, const Buffers&);
void tiled_data_gradients(const Context&, const DeformConvBackward&, const Plan&, const Buffers&);
void tiled_weight_gradient(const Context&, const DeformConvBackward&, const Plan&, const Buffers&);

// Turns the sums that the tiled kernels left into gradients. Unless `first`, adds to the weight's.
void unpack(const Context&, const DeformConvBackward&, const Plan&, const Buffers&, bool first);

void direct_forward(const Context&, const DeformConv&);
// The input's gradient goes to `sums`, which are laid out as grad_input: floats for halves, and
// otherwise of the input's type or doubles.
void direct_data_gradients(const Context&, const DeformConvBackward&, const Array& sums);
void direct_weight_gradient(const Context&, const DeformConvBackward&);

// Faster than the direct kernels, for the layers that they suit.
bool suits_double_products(const DeformLayer&);
void double_forward(const Context&, const DeformConv&);
void double_weight_gradient(const Context&, const DeformConvBackward&);

void bias_gradient(const Context&, const DeformConvBackward&);

}  // namespace pyops::cuda::deform
