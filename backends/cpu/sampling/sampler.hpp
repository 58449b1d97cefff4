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

// A batch of 2-D images as the slices of one. An image that the batch shares stays one slice.
inline Image stacked(Image image) {
  if (image.pixels() == 1) image.stride[0] = image.stride[1] = image.batch_stride;
  if (image.batch_stride) image.size[2] = image.batch, image.stride[2] = image.batch_stride;
  image.batch = 1;
  return image;
}

// An image of that size in which offsets count pixels.
inline Image counting_pixels(Image image) {
  image.stride[0] = 1;
  for (int a = 1; a < 3; ++a) image.stride[a] = image.stride[a - 1] * image.size[a - 1];
  return image;
}

// `coordinate` is f32 only if the sums are.
struct Sampler : ImageSampler {
  const CoordinateSource& source;
  Coords coords;

  bool displaced() const { return coords == Coords::displacement; }
  // Whether a 2-D call has slices. The points of each then read that slice of the input.
  bool is_stack() const { return dims == 2 && size[2] > 1; }

  template <class Real>
  Axis<Real> axis(int a) const {
    return axis_in<Real>(coords, a);
  }
};

}  // namespace pyops::cpu::sampling
