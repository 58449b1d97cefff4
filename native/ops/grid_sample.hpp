// grid_sample, as backends receive it.
#pragma once

#include <initializer_list>

#include "ops/sampling.hpp"
#include "runtime/image.hpp"

namespace pyops {

// What the two passes share.
struct GridSampler {
  int dims;
  // Any layout. Floating, or in the forward pass an 8- or 16-bit integer, which is summed in float,
  // rounded to even and saturated. Under `nearest`, any type of at most 8 bytes.
  // `batch` is the call's: an image that all of it shares has a batch_stride of 0.
  Image input;
  // (batch, points, dims) in the order x, y, z. Its dtype is the input's, or `coordinate`.
  Array grid;
  int64_t grid_batch_stride;  // 0 if the batch shares one grid
  int64_t size[3];            // of the output
  // f64 if the image or the grid is, and also when an axis is longer than kLongestFloatAxis or one
  // image reaches past 32-bit offsets. With f32, offsets within an image of `input` or of its
  // gradient fit in int32_t.
  DType coordinate;
  Mode mode;
  Padding padding;
  bool normalized, align_corners;
  bool displacement;  // a point's origin is its own position in the output, and otherwise 0
  double fill;        // what taps outside read
  double nan;         // the result at an undefined point: NaN, or the fill value for integers

  PYOPS_INLINE int64_t points() const { return size[0] * size[1] * size[2]; }

  template <class Real>
  PYOPS_INLINE Axis<Real> axis(int a) const {
    const Coords in_pixels = displacement ? Coords::displacement : Coords::pixel;
    return make_axis<Real>(input.size[a], padding, normalized ? Coords::normalized : in_pixels,
                           align_corners);
  }

  void keep_images(int64_t first, int64_t count) {
    input = input.select(first, count);
    grid.data = grid.as<char>() + first * grid_batch_stride * size_of(grid.dtype);
  }
};

struct GridSample : GridSampler {
  Image output;  // channels-last if the input is and there are several points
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
