// How thickly the points of a call lie on its image, as far as the host can tell from the shapes.
#pragma once

#include "ops/image_sampler.hpp"

namespace pyops::cuda {

inline constexpr int kMostFloatTerms = 256;  // of a sum that is sure to keep five digits

inline int taps_per_point(const ImageSampler& call) {
  const int side = taps_of(call.mode);
  return side * side * (call.dims == 3 ? side : 1);
}

inline double points_per_pixel(const ImageSampler& call) {
  const int64_t sharers = call.input.batch_stride == 0 ? call.input.batch : 1;
  return double(call.points()) * sharers / call.input.pixels();
}

inline double taps_per_pixel(const ImageSampler& call) {
  return points_per_pixel(call) * taps_per_point(call);
}

}  // namespace pyops::cuda
