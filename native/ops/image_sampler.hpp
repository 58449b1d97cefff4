// What the requests of grid_sample and warp share: an image, and the rules by which it is read.
#pragma once

#include "ops/sampling.hpp"
#include "runtime/image.hpp"

namespace pyops {

struct ImageSampler {
  int dims;
  // Any layout. Floating, or in the forward pass an 8- or 16-bit integer, which is summed in float,
  // rounded to even and saturated. Under `nearest`, any type of at most 8 bytes. For a spline it
  // holds the coefficients, margins included, and the output may have a narrower type.
  // `batch` is the call's: an image that all of it shares has a batch_stride of 0.
  Image input;
  int64_t size[3];  // of the output
  // f64 if the image or a grid is, and also when an axis is longer than kLongestFloatAxis or one
  // image reaches past 32-bit offsets. With f32, offsets within an image of `input` or of its
  // gradient fit in int32_t.
  DType coordinate;
  Mode mode;
  Padding padding;
  int order, margin;  // as in Axis
  // Positions are rounded and summed as SciPy does. Under `nearest`, `coordinate` is then f64.
  bool as_scipy;
  bool align_corners;
  bool ties_up;  // as in Axis
  double fill;   // what taps outside read
  double nan;    // the result at an undefined point: NaN, or the fill value for integers

  PYOPS_INLINE int64_t points() const { return size[0] * size[1] * size[2]; }

  PYOPS_INLINE int margin_of(int a) const { return a < dims ? margin : 0; }
  // Of the image that coordinates refer to.
  PYOPS_INLINE int64_t length(int a) const { return input.size[a] - 2 * margin_of(a); }

  template <class Real>
  PYOPS_INLINE Axis<Real> axis_in(Coords coords, int a) const {
    Axis<Real> axis = make_axis<Real>(length(a), padding, coords, align_corners, margin_of(a));
    axis.ties_up = ties_up, axis.rounds_last = as_scipy && mode == Mode::nearest;
    axis.order = static_cast<std::int8_t>(order);
    return axis;
  }
};

}  // namespace pyops
