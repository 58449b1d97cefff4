// The gradient of a convolution's bias.
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cpu::deform {

// Sums a flat image over its batch and pixels, in an order that its shape and layout alone decide.
void sum_channels(const Context& context, const Image& image, const Array& sums);

}  // namespace pyops::cpu::deform
