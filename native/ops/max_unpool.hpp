// max_unpool2d and max_unpool3d, as backends receive them.
//
// Data has 2, 4 or 8 bytes and is only moved. Indices are int32 or int64. All images of a request
// are flat and in one layout, except that an image of one pixel counts as both. A bad index is
// never dereferenced: it fails the call if `check_indices`, and is skipped otherwise.
#pragma once

#include "ops/window.hpp"
#include "runtime/image.hpp"

namespace pyops {

// Among duplicates the last wins, or on a GPU any one unless `deterministic`.
struct MaxUnpool {
  Window window[3];  // where the indices probably lie, and no more than a hint
  Image input, indices, output;
  bool check_indices, deterministic;
};

struct MaxUnpoolBackward {
  Image grad_output, indices, grad_input;
  bool check_indices;
};

[[noreturn]] inline void fail_outside_plane(int64_t index, int64_t pixels) {
  fail(PYOPS_ERROR_INDEX, "indices must lie in [0, ", pixels, "), got ", index);
}

}  // namespace pyops
