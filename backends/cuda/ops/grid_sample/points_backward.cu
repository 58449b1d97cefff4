// The gradients with a thread for each point, both in one pass if both are wanted.
//
// The grid's gradient gathers as the forward pass does. The input's goes through a Window, unless
// the block finds that its points are scattered, and then straight to global memory. So do the
// taps of splines of orders 4 and 5, which outgrow a window.
#include "cuda/accumulate/runs.cuh"
#include "cuda/ops/grid_sample/corners.cuh"
#include "cuda/ops/grid_sample/grid_gradient.cuh"
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/runtime/dependent_launch.cuh"
#include "cuda/sampling/pairs.cuh"
#include "cuda/sampling/tap_sums.cuh"
#include "cuda/sampling/window.cuh"

namespace pyops::cuda::grid {
namespace {

// For nearest sampling into consecutive channels. The whole warp calls this, with a null `pixel`
// for a point that has none.
template <class T>
__device__ __forceinline__ void add_in_pairs(float* pixel, const T* gradient, int64_t stride,
                                             int channels) {
  constexpr int kSector = 8;  // channels: with no more, a warp still reads whole sectors of planes
  struct Term {
    float* sum;
    T value;
  };
  each_pair<kSector>(
      channels,
      [&](Pair pair) {
        float* const sum = pair.take(pixel);
        const T* const term = pair.take(gradient) + pair.channel * stride;
        return sum ? Term{sum + pair.channel, fetch(term)} : Term{};
      },
      [](const Term& term) { atomic_add_if(term.sum != nullptr, term.sum, widen(term.value)); });
}

// As a dependent, its primary only clears the sums, so only the additions wait for it.
template <class T, class K>
__global__ void __launch_bounds__(kPointThreads, resident_blocks<float, K>(Work::window))
    scatter_points(const __grid_constant__ GridLocator<float> locator,
                   const __grid_constant__ Tiling<float> tiling, Image input, Image grad_output,
                   Image sums, CornerSums corners, GridGradient grad_grid, int chunk) {
  constexpr bool kInterpolates = K::kMode != Mode::nearest;
  using Sums = Window<K, kPointThreads>;
  constexpr int kMost = kInterpolates ? Sums::kChannels : 3;  // channels at a time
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

  const auto gradient = [&](unsigned c) { return upstream.read(c, spot.live); };
  auto stencil = locator.locate<T, K>(spot);
  if constexpr (kInterpolates) {
    if (grad_grid && spot.live) write_slopes(stencil, upstream, input, spot, grad_grid);
    load_ahead();
    wait_for_primary();
    if (tiling.images == 1) {
      __shared__ typename Sums::Memory memory;
      Sums window(memory);
      if (window.open(stencil, upstream.count)) {
        return each_gradient([&](const auto& grads, unsigned offset) {
          window.add(grads, sums, spot.image, offset);
        });
      }
    }
    take_corner(stencil, corners, sums, spot.image, channel, end, gradient);
    scatter_in_pairs(stencil, sums, spot.image, channel, end, gradient);
  } else {
    load_ahead();
    const unsigned pixel = stencil.offset({}, sums.stride);
    float* const own_sums = sums.as<float>() + spot.image * sums.batch_stride + pixel;
    const Runs runs(stencil.inside({}) ? own_sums : nullptr);
    Piles<kPointThreads> piles;
    // Halves have digits to spare.
    if constexpr (!kIsHalf<T>) piles.find(runs.longest() == kWarp ? own_sums : nullptr);
    wait_for_primary();
    // A run lies on one pixel, so it goes to a corner as a whole.
    take_corner(stencil, corners, sums, spot.image, channel, end, gradient);
    constexpr int kShortRun = 4;
    if (stride == 1 && !piles.any && sums.dtype == DType::f32 &&
        upstream.count >= kFewestPairedChannels && runs.longest() <= kShortRun) {
      const bool adds = stencil.inside({}) && stencil.weight[0][0] != 0;
      const T* const first = shifted(grad_output.as<T>() + spot.image * grad_output.batch_stride,
                                     upstream.place + channel * upstream.stride);
      return add_in_pairs(adds ? own_sums + channel : nullptr, first, grad_output.channel_stride,
                          upstream.count);
    }
    const bool adds = runs.leads && piles.leads() && stencil.weight[0][0] != 0;
    with_sums(sums, spot.image, [&](auto* totals) {
      each_gradient([&](auto& grads, unsigned offset) {
        runs.gather(grads);
        piles.gather(grads);
        for (const float grad : grads)
          atomic_add_if(adds, shifted(totals, pixel + offset), grad), offset += stride;
      });
    });
  }
}

template <class T, class Real, class K>
__global__ void __launch_bounds__(kPointThreads, resident_blocks<Real, K>(Work::slopes))
    slope_points(const __grid_constant__ GridLocator<Real> locator,
                 const __grid_constant__ Tiling<Real> tiling, Image input, Image grad_output,
                 GridGradient grad_grid, IndexOf<Real> chunk) {
  allow_dependent_launch();
  locator.template each_point<T, K>(
      tiling, tiling.template first<K::kDims>(), [&](const auto& spot, const auto& stencil) {
        write_slopes(stencil, Upstream<T, Real>(grad_output, spot, chunk), input, spot, grad_grid);
      });
}

template <class T, class Real, class K>
void launch_points(const Context& context, const GridSampleBackward& call,
                   const CornerSums& corners) {
  const int64_t channels = call.input.channels;
  const int64_t chunk = scatter_chunk(context, output_of(call));
  const auto locator = locator_of<Real>(call);
  with_grid_gradient<Real>(context, call, chunk, [&](const GridGradient& grad_grid) {
    if constexpr (sizeof(Real) == 4 && K::kMode != Mode::quintic) {
      if (call.grad_input) {
        const Tiling<float> tiling(output_of(call), kPointThreads, K::kTileWidth);
        Grid grid = tiling.grid(channels, chunk);
        grid.dependent = chunk >= channels;  // or the parts' allocator may have queued other work
        return launch(context, scatter_points<T, K>, grid, locator, tiling, call.input,
                      call.grad_output, call.grad_input, corners, grad_grid, chunk);
      }
    }
    if constexpr (K::kMode != Mode::nearest) {
      const Tiling<Real> tiling(output_of(call), kPointThreads, kWarp,
                                rounds_for(context, output_of(call), call.mode));
      launch(context, slope_points<T, Real, K>, tiling.grid(channels, chunk), locator, tiling,
             call.input, call.grad_output, grad_grid, chunk);
    }
  });
}

__global__ void add_corner_sums(CornerSums corners, Image sums) {
  wait_for_primary();
  const int corner = threadIdx.x % CornerSums::kCorners;
  const int64_t plane = thread_index() / CornerSums::kCorners;
  const int64_t image = plane / sums.channels, channel = plane % sums.channels;
  if (image >= sums.batch) return;
  // On an axis of one pixel, the far corners are the near ones, and have no sums.
  double total = 0;
#pragma unroll 8
  for (int copy = 0; copy < corners.copies; ++copy)
    total += *corners.at(image, channel, corner, copy);
  if (total == 0) return;
  float* sum = sums.as<float>() + image * sums.batch_stride + channel * sums.channel_stride;
  for (int a = 0; a < 3; ++a) sum += (corner >> a & 1) * (sums.size[a] - 1) * sums.stride[a];
  *sum += total;
}

template <class Real, class K>
struct GridStencils {
  GridLocator<Real> locator;

  __device__ __forceinline__ Stencil<Real, K> operator()(const Spot<Real>& spot) const {
    return locator.template locate<Any, K>(spot);
  }
};

template <class Real, class K>
void sum_by_taps(const Context& context, const GridSampleBackward& call) {
  const Tiling<Real> tiling(output_of(call), kPointThreads, K::kTileWidth);
  sum_taps<Real, K>(context, call, output_of(call), tiling,
                    GridStencils<Real, K>{locator_of<Real>(call)});
}

}  // namespace

void sum_quintic(const Context& context, const GridSampleBackward& call) {
  with_kind<Mode::quintic>(call.dims, call.mode, [&]<class K>(K) {
    call.coordinate == DType::f32 ? sum_by_taps<float, K>(context, call)
                                  : sum_by_taps<double, K>(context, call);
  });
}

void add_corners(const Context& context, const CornerSums& corners, const Image& sums) {
  launch_as_dependent(context, add_corner_sums,
                      cover(sums.batch * sums.channels * CornerSums::kCorners), corners, sums);
}

void differentiate_points(const Context& context, const GridSampleBackward& call,
                          const CornerSums& corners) {
  with_kind<Mode::nearest, Mode::linear, Mode::cubic, Mode::quintic>(
      call.dims, call.mode, [&]<class K>(K) {
        with_floating_kernel<K>(call.input.dtype, call.coordinate,
                                [&]<class T, class Real>(T, Real) {
                                  launch_points<T, Real, K>(context, call, corners);
                                });
      });
}

}  // namespace pyops::cuda::grid
