// max_pool2d and max_pool3d, as backends receive them.
//
// Data is floating, int32 or int64. All images of a request are flat and in one layout, except that
// an image of one pixel counts as both.
#pragma once

#include "ops/window.hpp"
#include "runtime/image.hpp"

namespace pyops {

// Every window holds at least one element of the input.
struct MaxPool {
  Window window[3];
  Image input, output;  // For CUDA, the input is only linear.
  Image indices;        // optional, int64
};

// Sums are the same on every run, with halves in float and integers wrapping. An index is bad
// unless it names a tap of its own window that lies in the input.
struct MaxPoolBackward {
  Window window[3];
  Image grad_output, grad_input;
  Image indices;  // int32 or int64
  bool check_indices;
};

// Whether `value` replaces `best` while a window is scanned in row-major order.
template <class T>
PYOPS_INLINE auto wins(T value, T best) {
  return (value > best) | (value != value);
}

[[noreturn]] inline void fail_outside_window(int64_t index) {
  fail(PYOPS_ERROR_INDEX, "indices must each name an element of their own window, got ", index);
}

}  // namespace pyops
