// What an operator tells the shared sampling code: which image is read, by which rules, and where.
//
//                                                   +--> interpolate   the samples
//   CoordinateSource --> Locator --> stencils ------+--> find_slopes   the coordinates' gradient
//                                                   +--> scatter       the image's gradient
//
// Only the locator knows of paddings and coordinates, and only the passes (passes.hpp) of channels.
#pragma once

#include "ops/image_sampler.hpp"

namespace pyops::cpu::sampling {

class CoordinateSource;

// `coordinate` is f32 only if the sums are.
struct Sampler : ImageSampler {
  const CoordinateSource& source;
  Coords coords;

  bool displaced() const { return coords == Coords::displacement; }

  template <class Real>
  Axis<Real> axis(int a) const {
    return make_axis<Real>(input.size[a], padding, coords, align_corners, ties_up);
  }
};

}  // namespace pyops::cpu::sampling
