// How the corners of a cell make up a sample and its derivatives.
#pragma once

#include "ops/sampling.hpp"

namespace pyops::cuda::deform {

// A sample and its derivatives by position, summed one plane of corners at a time.
template <class Real>
struct alignas(16) Slopes {
  Real along[3] = {}, value = 0;

  // Corner c has the weight x[c % 2] * y[c / 2] * share. `plane` is 0 for the lower one.
  __device__ __forceinline__ void add_plane(int plane, const Real (&corner)[4], const Real (&x)[2],
                                            const Real (&y)[2], Real share) {
    const auto blend = [](const Real(&weights)[2], Real first, Real second) {
      return weighted(weights[0], first) + weighted(weights[1], second);
    };
    const Real top = blend(x, corner[0], corner[1]), bottom = blend(x, corner[2], corner[3]);
    const Real sample = blend(y, top, bottom);
    along[0] += weighted(share, blend(y, corner[1] - corner[0], corner[3] - corner[2]));
    along[1] += weighted(share, bottom - top);
    along[2] += plane ? sample : -sample;
    value += weighted(share, sample);
  }
};

}  // namespace pyops::cuda::deform
