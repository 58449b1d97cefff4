// The two gradients are separate passes: one belongs to the points, and the other to the pixels.
#pragma once

#include "cpu/primitives/range.hpp"
#include "runtime/backend.hpp"

namespace pyops::cpu::grid {

// For each tile of the call, the pixels at which its blocks start. The image's gradient may need
// them, and the pass before it mostly has them for free.
struct Reaches {
  Range* tiles;  // null if there is no use for them
  bool found = false;
};

void grid_gradient(const Context& context, const GridSampleBackward& request, Reaches& reaches);
void input_gradient(const Context& context, const GridSampleBackward& request, Reaches reaches);

}  // namespace pyops::cpu::grid
