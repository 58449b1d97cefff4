// The points that `border` sends to the corners of an image.
//
// They can be any share of all points, so float atomics would lose their sum's digits. They are
// taken out of their stencils instead, and summed apart in double.
#pragma once

#include "cuda/accumulate/scatter.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/sampling/stencil.cuh"

namespace pyops::cuda::grid {

// If the whole point lies on a corner of `image`, adds gradient(channel) to that for the channels
// from `first` to below `end`, and leaves the point no weight. Its slopes are 0 either way.
template <class K, class Gradient>
__device__ __forceinline__ void take_corner(sampling::Stencil<float, K>& stencil,
                                            const CornerSums& corners, const Image& image,
                                            int number, int first, int end,
                                            const Gradient& gradient) {
  if (!corners.sums || stencil.inner) return;
  int corner = 0;
  for (int a = 0; a < K::kDims; ++a) {
    const int pixel = stencil.index[a][0];
    const bool clipped = K::kMode == Mode::linear ? stencil.weight[a][K::kSide - 1] == 0
                                                  : stencil.index[a][K::kSide - 1] == pixel;
    if (!clipped || (pixel != 0 && pixel != int(image.size[a]) - 1)) return;
    corner |= (pixel != 0) << a;
  }
  const int copy = blockIdx.x & (corners.copies - 1);
#pragma unroll 1
  for (int channel = first; channel < end; ++channel) {
    atomic_add_if(true, corners.at(image.batch_stride ? number : 0, channel, corner, copy),
                  gradient(channel));
  }
  for (int a = 0; a < K::kDims; ++a) {
    for (float& weight : stencil.weight[a]) weight = 0;
  }
}

}  // namespace pyops::cuda::grid
