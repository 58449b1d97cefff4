// The kernels of deform_attention. All but the softmax take weights that are normalised already.
#pragma once

#include "cuda/runtime/device.hpp"
#include "ops/deform_attention.hpp"

namespace pyops::cuda::attention {

// `weights` has the dtype of the sums.
void softmax(const Context& context, const Attention& request, const Array& weights);
// Turns the gradient of the normalised weights into that of the logits, in place.
void pull_back_softmax(const Context& context, const DeformAttentionBackward& request);

void attend(const Context& context, const DeformAttention& request);
void point_gradients(const Context& context, const DeformAttentionBackward& request);
void value_gradient(const Context& context, const DeformAttentionBackward& request);

}  // namespace pyops::cuda::attention
