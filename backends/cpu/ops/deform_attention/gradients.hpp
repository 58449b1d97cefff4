// The two halves of the backward pass. Both take weights that are normalised already.
#pragma once

#include "ops/deform_attention.hpp"
#include "runtime/backend.hpp"

namespace pyops::cpu::attention {

void point_gradients(const DeformAttentionBackward& request);
void value_gradient(const Context& context, const DeformAttentionBackward& request);

}  // namespace pyops::cpu::attention
