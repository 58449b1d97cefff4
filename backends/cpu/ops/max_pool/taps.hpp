// Which taps of a window lie inside the image.
#pragma once

#include "cpu/primitives/range.hpp"
#include "ops/window.hpp"

namespace pyops::cpu {

// Those that do for at least one of the outputs from `first` to `last`, and perhaps some between.
PYOPS_INLINE Range taps_inside(const Window& window, int64_t first, int64_t last, int64_t size) {
  const int64_t before = -window.position(last, 0), room = size - window.position(first, 0);
  return {before > 0 ? divide_up(before, window.dilation) : 0,
          room < window.span() ? divide_up(room, window.dilation) : window.kernel};
}

PYOPS_INLINE Range taps_inside(const Window& window, int64_t output, int64_t size) {
  return taps_inside(window, output, output, size);
}

// The rows of the image that the windows of one row of outputs cover.
struct WindowRows {
  int64_t first;  // the index of the first one's first pixel
  int64_t depth, height, depth_step, height_step;

  WindowRows(const Window (&window)[3], const int64_t (&size)[3], int64_t y, int64_t z) {
    const Range down = taps_inside(window[1], y, size[1]);
    const Range deep = taps_inside(window[2], z, size[2]);
    first =
        (window[2].position(z, deep.begin) * size[1] + window[1].position(y, down.begin)) * size[0];
    depth = deep.size(), height = down.size();
    // A lone tap may have any dilation, and the product could overflow.
    depth_step = depth > 1 ? window[2].dilation * size[1] * size[0] : 0;
    height_step = height > 1 ? window[1].dilation * size[0] : 0;
  }

  // Calls visit(index) with each row's first pixel, in order.
  template <class Visit>
  PYOPS_INLINE void for_each(const Visit& visit) const {
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t j = 0; j < height; ++j) visit(first + k * depth_step + j * height_step);
    }
  }
};

}  // namespace pyops::cpu
