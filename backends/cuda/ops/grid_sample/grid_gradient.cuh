// The grid's gradient, to which each block adds the share of its run of channels.
#pragma once

#include <array>

#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/runtime/parts.hpp"
#include "cuda/sampling/slopes.cuh"

namespace pyops::cuda::grid {

// It has a part for each blockIdx.y.
struct GridGradient : Array {
  int64_t batch, points;

  // T is the image's type.
  template <class T, class Real, int kDims>
  __device__ __forceinline__ void write(const Spot<Real>& spot, const Real (&slopes)[kDims]) const {
    using Offset = OffsetOf<Real>;
    const auto number = (blockIdx.y * Offset(batch) + spot.image) * Offset(points) + spot.point;
    const auto store = [&]<class G>(G) {
      auto& point = *shifted(as<std::array<G, kDims>>(), number);
      for (int a = 0; a < kDims; ++a) point[a] = narrow<G>(slopes[a]);
    };
    if constexpr (sizeof(Real) == 8 || std::is_same_v<T, Any>) {
      switch_floating(dtype, store);
    } else if (kIsHalf<T> && dtype != DType::f32) {
      store(T{});
    } else {
      store(float{});
    }
  }
};

// For a thread that has a point to itself.
template <class T, class Real, class K>
__device__ __forceinline__ void write_slopes(const Stencil<Real, K>& stencil,
                                             const Upstream<T, Real>& upstream, const Image& input,
                                             const Spot<Real>& spot,
                                             const GridGradient& grad_grid) {
  Real slopes[K::kDims];
  find_slopes(stencil, upstream, input, spot, slopes);
  grad_grid.write<T>(spot, slopes);
}

// Calls queue(GridGradient), which launches blocks that take `chunk` channels each.
template <class Real, class Queue>
void with_grid_gradient(const Context& context, const GridSampleBackward& call, int64_t chunk,
                        const Queue& queue) {
  const int64_t count = call.input.batch * call.points() * call.dims;
  sum_in_parts<Real>(
      context, call.grad_grid, divide_up(call.input.channels, chunk), count,
      [&](const Array& parts) { queue(GridGradient{parts, call.input.batch, call.points()}); });
}

}  // namespace pyops::cuda::grid
