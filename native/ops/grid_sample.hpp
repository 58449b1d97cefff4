// grid_sample, as backends receive it.
#pragma once

#include <initializer_list>

#include "ops/image_sampler.hpp"

namespace pyops {

// What the two passes share.
struct GridSampler : ImageSampler {
  // (batch, points, dims) in the order x, y, z. Its dtype is the input's, or `coordinate`.
  Array grid;
  int64_t grid_batch_stride;  // 0 if the batch shares one grid
  // Unless 0, the grid is (batch, dims, points) instead, with this step from x to y to z. That is
  // only for the samples of a spline, and for a grid whose dtype is `coordinate`.
  int64_t grid_plane_stride;
  bool normalized;
  bool displacement;  // a point's origin is its own position in the output, and otherwise 0

  template <class Real>
  PYOPS_INLINE Axis<Real> axis(int a) const {
    const Coords in_pixels = displacement ? Coords::displacement : Coords::pixel;
    return axis_in<Real>(normalized ? Coords::normalized : in_pixels, a);
  }

  void keep_images(int64_t first, int64_t count) {
    input = input.select(first, count);
    grid.data = grid.as<char>() + first * grid_batch_stride * size_of(grid.dtype);
  }
};

struct GridSample : GridSampler {
  // Channels-last if the input is and there are several points. Its images may lie apart.
  Image output;
  // `fill` and `nan` as exact elements of the input's type, in the low bytes, for `nearest`.
  uint64_t fill_bits, nan_bits;

  // The same request for `count` images, from `first` on.
  GridSample select(int64_t first, int64_t count) const {
    GridSample some = *this;
    some.keep_images(first, count);
    some.output = output.select(first, count);
    return some;
  }
};

// At least one gradient is wanted. Under `nearest`, that is grad_input alone.
struct GridSampleBackward : GridSampler {
  Image grad_output;  // flat, in either layout, with the input's dtype
  // Channels-last if the input is. Its `batch` is 1 if the image is shared, and it then receives
  // the sum over the call's batch.
  Image grad_input;
  // (batch, points, dims) even if the grid is shared. Its dtype is the input's, or `coordinate`,
  // and need not be the grid's.
  Array grad_grid;
  bool deterministic;
  bool adds_to_grid;  // only if `coordinate` and grad_grid are f64

  // The same request for `count` images, from `first` on. grad_input must not be shared.
  GridSampleBackward select(int64_t first, int64_t count) const {
    GridSampleBackward some = *this;
    some.keep_images(first, count);
    some.grad_output = grad_output.select(first, count);
    some.grad_input = grad_input.select(first, count);
    if (grad_grid) {
      some.grad_grid.data =
          grad_grid.as<char>() + first * points() * dims * size_of(grad_grid.dtype);
    }
    return some;
  }
};

}  // namespace pyops
