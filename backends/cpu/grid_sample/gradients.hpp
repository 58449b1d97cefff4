// The two gradients are separate passes: one belongs to the points, and the other to the pixels.
#pragma once

#include "runtime/backend.hpp"

namespace pyops::cpu::grid {

void grid_gradient(const Context& context, const GridSampleBackward& request);
void input_gradient(const Context& context, const GridSampleBackward& request);

}  // namespace pyops::cpu::grid
