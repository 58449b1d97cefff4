// The gradients with a thread for each point, both in one pass if both are wanted.
//
// The grid's gradient gathers as the forward pass does. The input's goes through a Window, unless
// the block finds that its points are scattered, and then straight to global memory.
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/ops/grid_sample/runs.cuh"
#include "cuda/ops/grid_sample/slopes.cuh"
#include "cuda/ops/grid_sample/window.cuh"
#include "cuda/runtime/dependent_launch.cuh"

namespace pyops::cuda::grid {
namespace {

constexpr int kFewestChannels = 6;  // of a block: fewer would not pay for locating its points again

// Scattered atomics cost a sector each. Two lanes therefore add the two neighbouring taps of one
// point together, and then those of the other.
template <class K>
__device__ __forceinline__ void scatter_in_pairs(const Stencil<float, K>& stencil, float grad,
                                                 float* totals, unsigned plane,
                                                 const int64_t (&stride)[3]) {
  const bool odd = threadIdx.x % 2;
  stencil.each_row([&](int y, int z) {
    for (int x = 0; x < K::kSide; x += 2) {
      float *sums[2], terms[2];
      for (int i = 0; i < 2; ++i) {
        sums[i] = stencil.inside({x + i, y, z})
                      ? shifted(totals, plane + stencil.offset({x + i, y, z}, stride))
                      : nullptr;
        terms[i] = stencil.weight[0][x + i] * stencil.row_weight(y, z) * grad;
      }
      const auto address = reinterpret_cast<std::uintptr_t>(odd ? sums[0] : sums[1]);
      auto* sum = reinterpret_cast<float*>(__shfl_xor_sync(kAllLanes, address, 1));
      const float term = __shfl_xor_sync(kAllLanes, odd ? terms[0] : terms[1], 1);
      for (int i = 0; i < 2; ++i) {
        float* const target = odd == i ? sums[i] : sum;
        add_global_if(target, target, odd == i ? terms[i] : term);
      }
    }
  });
}

// As a dependent, its primary only clears the sums, so only the additions wait for it.
template <class T, class K>
__global__ void __launch_bounds__(kPointThreads, resident_sum_blocks<float, K>())
    scatter_points(const __grid_constant__ Locator<float> locator,
                   const __grid_constant__ Tiling<float> tiling, Image input, Image grad_output,
                   Image sums, GridGradient grad_grid, int chunk) {
  constexpr bool kInterpolates = K::kMode != Mode::nearest;
  constexpr int kMost = kTogether<T, float, K>;
  allow_dependent_launch();
  const auto spot = tiling.first<K::kDims>();
  const Upstream<T, float> upstream(grad_output, spot, chunk);

  // Upstream gradients are loaded a group ahead, since barriers keep other work from hiding them.
  const unsigned end = upstream.first + upstream.count, stride = sums.channel_stride;
  unsigned channel = upstream.first;
  float ahead[kMost];
  const auto load_ahead = [&] {
    for (int c = 0; c < kMost; ++c)
      ahead[c] = upstream.read(channel + c, spot.live && channel + c < end);
  };
  const auto each_gradient = [&](auto add) {
    each_group<kMost>(upstream.count, [&](auto count) {
      float grads[count];
      for (int c = 0; c < count; ++c) grads[c] = ahead[c];
      channel += count;
      if (channel < end) load_ahead();
      add(grads, (channel - count) * stride);
    });
  };

  const auto stencil = locator.locate<T, K>(spot);
  float* const totals = sums.as<float>() + spot.image * sums.batch_stride;
  if constexpr (kInterpolates) {
    if (grad_grid && spot.live) write_slopes(stencil, upstream, input, spot, grad_grid);
    load_ahead();
    wait_for_primary();
    using Sums = Window<K, kPointThreads, kMost>;
    __shared__ __align__(16) typename Sums::Memory memory;
    if (tiling.images == 1) {
      if (Sums window(memory); window.open(stencil)) {
        return each_gradient(
            [&](const auto& grads, unsigned plane) { window.add(grads, totals, plane, sums); });
      }
    }
    each_group<1>(upstream.count, [&](auto) {
      scatter_in_pairs(stencil, upstream.read(channel, spot.live), totals, channel * stride,
                       sums.stride);
      ++channel;
    });
  } else {
    load_ahead();
    float* const pixel = shifted(totals, stencil.offset({}, sums.stride));
    const Runs runs(stencil.inside({}) ? pixel : nullptr);
    wait_for_primary();
    each_gradient([&](auto& grads, unsigned plane) {
      runs.gather(grads);
      for (const float grad : grads)
        add_global_if(runs.leads, shifted(pixel, plane), grad), plane += stride;
    });
  }
}

template <class Real, class K>
constexpr int resident_slope_blocks() {
  if (sizeof(Real) == 8) return resident_blocks<Real, K>() + (K::kTaps == 4);
  return resident_blocks<Real, K>() - (K::kTaps > 4 && K::kTaps <= 16);
}

template <class T, class Real, class K>
__global__ void __launch_bounds__(kPointThreads, resident_slope_blocks<Real, K>())
    slope_points(const __grid_constant__ Locator<Real> locator,
                 const __grid_constant__ Tiling<Real> tiling, Image input, Image grad_output,
                 GridGradient grad_grid, IndexOf<Real> chunk) {
  allow_dependent_launch();
  each_point<T, K>(locator, tiling, tiling.template first<K::kDims>(),
                   [&](const auto& spot, const auto& stencil) {
                     write_slopes(stencil, Upstream<T, Real>(grad_output, spot, chunk), input, spot,
                                  grad_grid);
                   });
}

template <class T, class Real, class K>
void launch_points(const Context& context, const GridSampleBackward& call) {
  const int64_t channels = call.input.channels;
  const int64_t threads = call.adds_to_grid ? 1 : 2 * device_of(context).resident_threads;
  const int64_t chunk = channel_chunk(call, threads, kFewestChannels);
  const Locator<Real> locator(call);
  with_grid_gradient<Real>(context, call, chunk, [&](const GridGradient& grad_grid) {
    if constexpr (sizeof(Real) == 4) {
      if (call.grad_input) {
        const Tiling<float> tiling(call, kPointThreads, K::kTileWidth);
        Grid grid = tiling.grid(channels, chunk);
        grid.dependent = chunk >= channels;  // or the parts' allocator may have queued other work
        return launch(context, scatter_points<T, K>, grid, locator, tiling, call.input,
                      call.grad_output, call.grad_input, grad_grid, chunk);
      }
    }
    if constexpr (K::kMode != Mode::nearest) {
      const Tiling<Real> tiling(call, kPointThreads, kWarp, rounds_for(context, call));
      launch(context, slope_points<T, Real, K>, tiling.grid(channels, chunk), locator, tiling,
             call.input, call.grad_output, grad_grid, chunk);
    }
  });
}

}  // namespace

void differentiate_planes(const Context& context, const GridSampleBackward& call) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic>(call, [&]<class K>(K) {
    with_floating_kernel<K>(
        call, [&]<class T, class Real>(T, Real) { launch_points<T, Real, K>(context, call); });
  });
}

}  // namespace pyops::cuda::grid
