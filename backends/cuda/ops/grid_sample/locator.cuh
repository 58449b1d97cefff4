// A request, as the shared sampling code sees it.
#pragma once

#include "cuda/sampling/locator.cuh"
#include "cuda/sampling/sources.cuh"
#include "ops/grid_sample.hpp"

namespace pyops::cuda::grid {

using namespace sampling;

template <class Real>
using GridLocator = Locator<GridSource<Real>>;

template <class Real>
GridLocator<Real> locator_of(const GridSampler& call) {
  const Axis<Real> axes[] = {call.axis<Real>(0), call.axis<Real>(1), call.axis<Real>(2)};
  return {{call.grid, call.grid_batch_stride / call.dims, call.grid_plane_stride},
          {axes, call.mode, Real(call.fill), Real(call.nan)}};
}

inline Output output_of(const GridSampler& call) {
  return {call.input.batch, call.input.channels, {call.size[0], call.size[1], call.size[2]}};
}

}  // namespace pyops::cuda::grid
