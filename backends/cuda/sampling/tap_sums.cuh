// The image's gradient for any stencil: a thread adds each of its point's taps to global memory.
#pragma once

#include "cuda/accumulate/scatter.cuh"
#include "cuda/runtime/operators.hpp"
#include "cuda/sampling/slopes.cuh"
#include "runtime/loops.hpp"

namespace pyops::cuda::sampling {

// `layout` gives the strides of the sums.
template <class Real, class K, class Stencils>
__global__ void __launch_bounds__(kPointThreads)
    scatter_taps(const __grid_constant__ Stencils stencil_at,
                 const __grid_constant__ Tiling<Real> tiling, Image grad_output, Image layout,
                 const __grid_constant__ Accumulator<Real> sums, IndexOf<Real> chunk) {
  const auto spot = tiling.template first<K::kDims>();
  const auto stencil = stencil_at(spot);
  if (!spot.live) return;
  const Upstream<Any, Real> upstream(grad_output, spot, chunk);
#pragma unroll 1
  for (auto channel = upstream.first; channel < upstream.first + upstream.count; ++channel) {
    const Real grad = upstream.read(channel);
    const int64_t plane = spot.image * layout.batch_stride + channel * layout.channel_stride;
    stencil.each_tap([&](auto tap, Real weight) {
      sums.add_by_call(plane + stencil.offset(tap, layout.stride), weight * grad);
    });
  }
}

// Calls fill(sums) with an image of `dtype` that is laid out as `result` is, and becomes it.
template <class Fill>
void sum_as(const Context& context, const Image& result, DType dtype, const Fill& fill) {
  if (result.dtype == dtype) return fill(result);
  const Workspace<char> memory(context, result.elements() * size_of(dtype));
  Image sums = result;
  sums.data = memory.get(), sums.dtype = dtype;
  fill(sums);
  run(context, image_copy(sums, result));
}

// The channels of a block that scatters.
inline int64_t scatter_chunk(const Context& context, const Output& output) {
  constexpr int kFewest = 6;  // fewer would not pay for locating its points again
  return channel_chunk(output, 2 * device_of(context).resident_threads, kFewest);
}

// Overwrites the request's grad_input. The whole warp calls stencil_at(spot), for the one point
// that `tiling` gives each thread. Floats are always summed in fixed point, which keeps their
// digits however many terms there are.
template <class Real, class K, class Request, class Stencils>
void sum_taps(const Context& context, const Request& call, const Output& output,
              const Tiling<Real>& tiling, const Stencils& stencil_at) {
  const int64_t chunk = scatter_chunk(context, output);
  const int64_t points = output.batch / call.grad_input.batch * output.points();
  sum_as(context, call.grad_input, dtype_of<Real>(), [&](const Image& sums) {
    scatter(context, sums.as<Real>(), sums.elements(), call.deterministic || sizeof(Real) == 4,
            points * K::kTaps, [&](const Accumulator<Real>& accumulator) {
              launch(context, scatter_taps<Real, K, Stencils>, tiling.grid(output.channels, chunk),
                     stencil_at, tiling, call.grad_output, sums, accumulator, chunk);
            });
  });
}

}  // namespace pyops::cuda::sampling
