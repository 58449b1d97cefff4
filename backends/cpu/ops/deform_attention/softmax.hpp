// The softmax over each row's weights, as a pass of its own. They are few beside the taps'
// channels.
#pragma once

#include "ops/deform_attention.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::attention {

// If the request has logits, points it at their softmax, which lasts as long as what is returned.
Workspace<char> normalise(const Context& context, Attention& request);

// Turns the gradient of the normalised weights into that of the logits, in place.
void pull_back_softmax(const DeformAttentionBackward& request);

}  // namespace pyops::cpu::attention
