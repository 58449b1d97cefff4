// What an operator tells the shared sampling code: which image is read, by which rules, and where.
//
//                                                   +--> interpolate   the samples
//   CoordinateSource --> Locator --> stencils ------+--> find_slopes   the coordinates' gradient
//                                                   +--> scatter       the image's gradient
//
// Only the locator knows of paddings and coordinates, and only the passes (passes.hpp) of channels.
#pragma once

#include "ops/sampling.hpp"
#include "runtime/image.hpp"

namespace pyops::cpu::sampling {

class CoordinateSource;

struct Sampler {
  int dims;
  // Any layout. `batch` is the call's: an image that all of it shares has a batch_stride of 0.
  Image input;
  const CoordinateSource& source;
  int64_t size[3];  // of each image's array of points
  // f32 only if the sums are, no axis is over kLongestFloatAxis, and offsets fit in int32_t.
  DType coordinate;
  Mode mode;
  Padding padding;
  Coords coords;
  bool align_corners;
  double fill;  // what taps outside read
  double nan;   // the sample at an undefined point

  int64_t points() const { return size[0] * size[1] * size[2]; }
  bool displaced() const { return coords == Coords::displacement; }

  template <class Real>
  Axis<Real> axis(int a) const {
    return make_axis<Real>(input.size[a], padding, coords, align_corners);
  }
};

}  // namespace pyops::cpu::sampling
