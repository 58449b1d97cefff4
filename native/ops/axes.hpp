// Reordering and merging axes, so that kernels meet few kinds of shape.
//
// Every backend is quickest where x is long and densest in memory. Many calls that lack such an
// axis are another call on the same memory that has one, and are submitted as that.
#pragma once

#include "ops/resize.hpp"
#include "ops/window.hpp"
#include "runtime/call.hpp"

namespace pyops {

// For pooling and unpooling, whose images are flat. Axes of length 1 go last, and an axis that one
// window covers whole merges with the next. Pixels keep their numbers, and windows their pixels. A
// global pool thus has one row and one window. `pooled` images may be absent, but for the first.
void merge_window_axes(Window (&window)[3], Image& whole, std::initializer_list<Image*> pooled);

// An (N, C, ...) argument that is sampled at `points` points in all. If its spatial axes lie in
// another order in memory, as a Fortran-ordered volume's do, and much of it is read, it is copied.
Image image_to_sample(Call& call, const Tensor& input, DType dtype, int64_t points);

struct ResizedImages {
  Image source, target;
};

// The images of a resize between two (N, C, ...) tensors, for which `axis` is rearranged.
//
// If the source's axes lie in another order in memory, only the smaller tensor is transposed, or
// neither if they agree. Axes of length 1 go last, and the signals of a 1-D resize become the rows
// of one image.
ResizedImages images_to_resize(Call& call, ResizeAxis (&axis)[3], Tensor source, Tensor target);

}  // namespace pyops
