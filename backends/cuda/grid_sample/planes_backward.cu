// Both gradients in one pass, with a thread for each point.
//
// The grid's gradient gathers as the forward pass does. The input's goes through a Window, unless
// the block finds that its points are scattered, and then straight to global memory.
#include "cuda/grid_sample/locator.cuh"
#include "cuda/grid_sample/parts.cuh"
#include "cuda/grid_sample/passes.hpp"
#include "cuda/grid_sample/window.cuh"

namespace pyops::cuda::grid {
namespace {

#ifndef BT
#define BT 256
#endif
constexpr int kThreads = BT;

// A thread's upstream gradients, in a run of channels.
template <class T, class Real>
struct Upstream {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;

  Picture<T, Real> picture;
  Offset place, stride;  // of the point in channel 0, and from channel to channel
  Index first, count;

  __device__ __forceinline__ Real read(Offset channel, bool wanted = true) const {
    return picture.read_if(wanted, place + channel * stride);
  }
};

template <class T, class Real, class K>
__device__ __forceinline__ void gather_slopes(const Stencil<Real, K>& stencil, const Upstream<T, Real>& upstream,
                                              const Image& input, IndexOf<Real> image, Real (&slopes)[K::kDims]) {
  using Offset = std::make_unsigned_t<IndexOf<Real>>;
  const Picture<T, Real> source(input, image);
  Offset channel = upstream.first;
  with_access<T>(stencil, input, [&](auto inner) {
    each_group<kTogether<T, Real, K>>(upstream.count, [&](auto count) {
      Real grads[count], total = 0;
      for (int c = 0; c < count; ++c) total += grads[c] = upstream.read(channel + c);
      const auto product = [&](auto tap) {
        Real dot = 0;
        for (int c = 0; c < count; ++c) {
          const Offset plane = (channel + c) * Offset(input.channel_stride);
          dot = fma(grads[c], stencil.template read<inner>(tap, source, plane, input.stride), dot);
        }
        return dot;
      };
      stencil.add_slopes(total, product, slopes);
      channel += count;
    });
  });
}

template <class T, class Real, class K>
__global__ void __launch_bounds__(kThreads, (sizeof(Real) == 8 || K::kTaps > 16 ? 512 : K::kTaps > 4 ? 1024 : 1280) / kThreads)
    differentiate_points(const __grid_constant__ Locator<Real> locator,
                         const __grid_constant__ Tiling<Real> tiling, Image input,
                         Image grad_output, Image sums, GridGradient grad_grid, IndexOf<Real> chunk) {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;
  constexpr bool kInterpolates = K::kMode != Mode::nearest;
  const auto spot = tiling.template first<K::kDims>();
  const auto stencil = locator.template locate<T, K>(spot);
  const Index first = blockIdx.y * chunk;
  const Upstream<T, Real> upstream{{grad_output, spot.image}, spot.point * Offset(grad_output.stride[0]),
                                   Offset(grad_output.channel_stride), first, min(chunk, Index(input.channels) - first)};
  if constexpr (kInterpolates) {
    if (grad_grid && spot.live) {
      Real slopes[K::kDims] = {};
      gather_slopes(stencil, upstream, input, spot.image, slopes);
      grad_grid.write<T>(spot, slopes);
    }
  }
  if constexpr (sizeof(Real) == 4) {
    if (!sums) return;
    float* const totals = sums.as<float>() + spot.image * sums.batch_stride;
    const unsigned end = first + upstream.count, stride = sums.channel_stride;
    unsigned channel = first;
    // Upstream gradients are loaded a group ahead, since barriers keep other work from hiding them.
    constexpr int kMost = kTogether<T, float, K>;
    float ahead[kMost];
    const auto load_ahead = [&] {
      for (int c = 0; c < kMost; ++c) ahead[c] = upstream.read(channel + c, spot.live && channel + c < end);
    };
    const auto each_gradient = [&](auto add) {
      each_group<kMost>(upstream.count, [&](auto count) {
        float grads[count];
        for (int c = 0; c < count; ++c) grads[c] = ahead[c];
        channel += count;
        if (channel < end) load_ahead();
        add(grads, channel - count);
      });
    };
    load_ahead();

    if constexpr (kInterpolates) {
      using Sums = Window<K, kThreads, kMost>;
      __shared__ __align__(16) typename Sums::Memory memory;
      if (tiling.images == 1) {
        if (Sums window(memory); window.open(stencil)) {
          return each_gradient([&](const auto& grads, unsigned from) { window.add(grads, totals, from * stride, sums); });
        }
      }
    }
    each_gradient([&](const auto& grads, unsigned from) {
#pragma unroll
      for (const float grad : grads) scatter_point(stencil, grad, totals, from++ * stride, sums.stride);
    });
  }
}

template <class T, class Real, Mode... kModes>
void launch_points(const Context& context, const GridSampleBackward& call) {
  const Tiling<Real> tiling(call, kThreads, knob("BW", 16));
  const int64_t chunk = channel_chunk(call, resident_threads(context) * knob("BC", 4) / 2, 6);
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
