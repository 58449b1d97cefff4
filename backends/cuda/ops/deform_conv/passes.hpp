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

// Parts of tiled_data_gradients: the input's gradient of a banded, deterministic plan, and the step
// from Buffers::marks to Buffers::bounds.
void spread_bands(const Context&, const DeformConvBackward&, const Plan&, const Buffers&);
void gather_marks(const Context&, const DeformLayer&, const Plan&, const Buffers&);

// Turns the sums that the tiled kernels left into gradients. Unless `first`, adds to the weight's.
void unpack(const Context&, const DeformConvBackward&, const Plan&, const Buffers&, bool first);

void direct_forward(const Context&, const DeformConv&);
// The input's gradient goes to `sums`: in the type of the sums, and laid out as grad_input.
void direct_data_gradients(const Context&, const DeformConvBackward&, void* sums);
void direct_weight_gradient(const Context&, const DeformConvBackward&);

void bias_gradient(const Context&, const DeformConvBackward&);

}  // namespace pyops::cuda::deform
