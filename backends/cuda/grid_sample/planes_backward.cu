// Both gradients in one pass, with a thread for each point.
//
// The grid's gradient gathers as the forward pass does. The input's goes through a Window, unless
// the block finds that its points are scattered, and then straight to global memory.
#include "cuda/grid_sample/parts.cuh"
#include "cuda/grid_sample/passes.hpp"
#include "cuda/grid_sample/window.cuh"

namespace pyops::cuda::grid {
namespace {

#ifndef BT
#define BT 256
#endif
constexpr int kThreads = BT;

template <class T, class Real, class K>
__global__ void __launch_bounds__(kThreads, (sizeof(Real) == 4 && K::kTaps <= 16 ? 1024 : 512) / kThreads)
    differentiate_points(const __grid_constant__ Locator<Real> locator,
                         const __grid_constant__ Tiling<IndexOf<Real>> tiling, Image input,
                         Image upstream, Image sums, GridGradient grad_grid, IndexOf<Real> chunk) {
  using Index = IndexOf<Real>;
  constexpr int kCount = kTogether<T, K>;
  constexpr bool kScatters = sizeof(Real) == 4, kInterpolates = K::kMode != Mode::nearest;
  const Index first = blockIdx.y * chunk, count = min(chunk, Index(input.channels) - first);
  const auto spot = tiling.first();
  const bool live = tiling.holds(spot);
  auto source = Cursor<T>(upstream) + spot.image * upstream.batch_stride +
                first * upstream.channel_stride + spot.point * upstream.stride[0];
  Real next[kCount];
  const auto read_upstream = [&](Index left) {
    for (int c = 0; c < kCount; ++c, source = source + upstream.channel_stride) {
      next[c] = source.template read<Real>(live && c < left);
    }
  };
  read_upstream(count);
  const auto stencil = locator.template locate<K>(spot, live);

  using Sums = Window<K, kThreads, kCount>;
  __shared__ __align__(16) typename Sums::Memory memory;
  Sums window(memory);
  bool windowed = false;
  if constexpr (kScatters && kInterpolates) {
    windowed = sums && tiling.images == 1 && window.open(stencil);
  }

  // Threads without a point still help to flush the window.
  const Index image = tiling.images == 1 ? tiling.image_of_block() : spot.image;
  auto plane = Cursor<T>(input) + image * input.batch_stride + first * input.channel_stride;
  float* sum = sums.as<float>() + image * sums.batch_stride + first * sums.channel_stride;
  Real slopes[K::kDims] = {};
#pragma unroll 1
  for (Index left = count; left > 0; left -= kCount) {
    Real grads[kCount], total = 0;
    for (int c = 0; c < kCount; ++c) total += grads[c] = next[c];
    read_upstream(left - kCount);
    if (kInterpolates && grad_grid) {
      with_access<T>(stencil, input, [&](auto inner) {
        const auto product = [&](auto tap) {
          Real dot = 0;
          auto channel = plane;
          for (int c = 0; c < kCount; ++c, channel = channel + input.channel_stride) {
            dot = fma(grads[c], read_tap<inner>(stencil, tap, input, channel, c < left), dot);
          }
          return dot;
        };
        stencil.add_slopes(total, product, slopes);
      });
      plane = plane + kCount * input.channel_stride;
    }
    if constexpr (kScatters) {
      if (kInterpolates && windowed) {
        __syncthreads();
        stencil.each_tap([&](auto tap, float weight) {
          for (int c = 0; c < kCount; ++c) {
            if (c < left) window.add(stencil, tap, c, weight * grads[c]);
          }
        });
        __syncthreads();
        window.flush(sum, sums, left);
      } else if (sums) {
        stencil.each_tap([&](auto tap, float weight) {
          float* pixel = sum + stencil.offset(tap, sums.stride);
          for (int c = 0; c < kCount; ++c, pixel += sums.channel_stride) {
            if (c < left) Sums::add_global(pixel, weight * grads[c]);
          }
        });
      }
      sum += kCount * sums.channel_stride;
    }
  }
  if (kInterpolates && grad_grid && live) grad_grid.write(spot, slopes);
}

template <class T, class Real, Mode... kModes>
void launch_points(const Context& context, const GridSampleBackward& call) {
  const Tiling<IndexOf<Real>> tiling(call, kThreads, knob("BW", 16));
  const int64_t chunk = channel_chunk(call, resident_threads(context) * knob("BC", 1) / 2, 2 * kQuad);
  with_grid_gradient<Real>(context, call, chunk, [&](const GridGradient& grad_grid) {
    with_kind<kModes...>(call, [&]<class K>(K) {
      launch(context, differentiate_points<T, Real, K>, tiling.grid(call.input.channels, chunk),
             Locator<Real>(call), tiling, call.input, call.grad_output, call.grad_input, grad_grid,
             chunk);
    });
  });
}

}  // namespace

void differentiate_planes(const Context& context, const GridSampleBackward& call) {
  using enum Mode;
  if (call.coordinate == DType::f64) {
    call.input.dtype == DType::f64 ? launch_points<double, double, linear, cubic>(context, call)
                                   : launch_points<Any, double, linear, cubic>(context, call);
  } else {
    with_type<float, Half, BFloat16>(call.input.dtype, [&]<class T>(T) {
      launch_points<T, float, linear, cubic, nearest>(context, call);
    });
  }
}

}  // namespace pyops::cuda::grid
