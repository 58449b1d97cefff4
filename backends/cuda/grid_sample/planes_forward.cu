// Interpolation with a thread for each point, which locates it once and walks the channels.
//
// In a smooth warp, neighbouring threads read neighbouring pixels, so the image is read in place
// and about once. What bounds the kernel is then instructions and loads in flight: warps away from
// the edges skip all bounds checks, and several channels are loaded before the first is used.
#include "cuda/grid_sample/locator.cuh"
#include "cuda/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

constexpr int kThreads = 256;

template <class T, class Real, class K>
__global__ void __launch_bounds__(kThreads, sizeof(Real) == 8 || K::kTaps > 16 ? 2 : K::kTaps > 8 ? 4 : 5)
    sample_points(const __grid_constant__ Locator<Real> locator,
                  const __grid_constant__ Tiling<Real> tiling, Image input, Image output,
                  IndexOf<Real> chunk, int ahead) {
  using Index = IndexOf<Real>;
  using Offset = std::make_unsigned_t<Index>;
  const Index first = blockIdx.y * chunk, channels = min(chunk, Index(input.channels) - first);
  const auto start = tiling.template first<K::kDims>();
  const Picture<T, Real> source(input, start.image), destination(output, start.image);
  each_point<T, K>(locator, tiling, start, [&](const auto& spot, const auto& stencil) {
    Index left = channels;
    Offset plane = first * Offset(input.channel_stride);
    Offset place = first * Offset(output.channel_stride) + spot.point * Offset(output.stride[0]);
    with_access<T>(stencil, input, [&](auto inner) {
      each_group<kTogether<T, Real, K>>(channels, [&](auto count) {
        Real samples[count];
        if constexpr (inner) {
          // Registers hold the loads of one group alone, so those of later ones start as prefetches.
          for (int c = 0; c < count; ++c) {
            const Offset later = plane + (ahead + c) * Offset(input.channel_stride);
            if (ahead && ahead + c < left) source.prefetch(later + stencil.offset({1, 1, K::kDims == 3}, input.stride));
          }
          left -= count;
        }
#pragma unroll
        for (Real& sample : samples) {
          sample = stencil.sample([&](auto tap) { return stencil.template read<inner>(tap, source, plane, input.stride); });
          plane += Offset(input.channel_stride);
        }
        for (const Real sample : samples) {
          destination.write(place, sample);
          place += Offset(output.channel_stride);
        }
      });
    });
  });
}

template <class T, class Real, Mode... kModes>
void launch_points(const Context& context, const GridSample& call) {
  const Tiling<Real> tiling(call, kThreads, knob("FW", 32), knob("FR", rounds_for(context, call)));
  with_kind<kModes...>(call, [&]<class K>(K) {
    const int64_t chunk = channel_chunk(call, knob("FC", 2) * resident_threads(context), kTogether<T, Real, K>);
    launch(context, sample_points<T, Real, K>, tiling.grid(call.input.channels, chunk),
           Locator<Real>(call), tiling, call.input, call.output, chunk, knob("PF", 0) * kTogether<T, Real, K>);
  });
}

}  // namespace

void sample_planes(const Context& context, const GridSample& call) {
  using enum Mode;
  const DType dtype = call.input.dtype;
  if (call.coordinate == DType::f64) {
    dtype == DType::f64 ? launch_points<double, double, linear, cubic>(context, call)
                        : launch_points<Any, double, linear, cubic>(context, call);
  } else if (is_floating(dtype)) {
    with_type<float, Half, BFloat16>(
        dtype, [&]<class T>(T) { launch_points<T, float, linear, cubic>(context, call); });
  } else if (call.mode == linear && dtype != DType::i8) {
    with_type<std::uint8_t, std::uint16_t, std::int16_t>(
        dtype, [&]<class T>(T) { launch_points<T, float, linear>(context, call); });
  } else {
    launch_points<Any, float, linear, cubic>(context, call);
  }
}

}  // namespace pyops::cuda::grid
