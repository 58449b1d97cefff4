// Sampling of any kind. A thread locates each of its points once, and walks the channels.
//
// Neighbouring threads read neighbouring pixels, so the image is read in place and about once.
#include "cuda/ops/warp/locator.cuh"

namespace pyops::cuda::warp {
namespace {

// Points of a thread, which share the cost of finding its column. A volume's costs twice as much.
constexpr int kMostRounds = 4;

// A block's run of channels, and where a thread's point has its first one.
template <class Real>
struct Channels {
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;

  __device__ __forceinline__ Channels(const Image& input, const Image& output, Index chunk,
                                      const Spot<Real>& spot)
      : first(blockIdx.y * chunk),
        count(min(chunk, Index(input.channels) - first)),
        plane(first * Offset(input.channel_stride)),
        place(first * Offset(output.channel_stride) + spot.point * Offset(output.stride[0])) {}

  Index first, count;
  Offset plane, place;  // in the input and in the output
};

template <class T, class Real, class K>
__global__ void __launch_bounds__(kPointThreads, kResidentBlocks<Real, K>)
    interpolate(const __grid_constant__ MatrixLocator<Real> locator,
                const __grid_constant__ Tiling<Real> tiling, Image input, Image output,
                IndexOf<Real> chunk) {
  using Offset = OffsetOf<Real>;
  const auto start = tiling.template first<K::kDims>();
  Column<Real, K>(locator, start).each_point(tiling, start, [&](const auto& spot, const auto& at) {
    with_access<T, kMostSampledTaps>(at.stencil, input, [&](auto stencil, auto inner) {
      if constexpr (!inner) stencil = stencil.pruned();
      Real total = 0;
      with_element<T, Real, K, true>(input.dtype, [&]<class S>(S) {
        const Picture<S, Real> source(input, start.image), destination(output, start.image);
        Channels<Real> channels(input, output, chunk, spot);
#pragma unroll 1
        for (auto left = channels.count; left > 0; --left) {
          const Real sample = stencil.template sample<decltype(inner)::value>([&](auto tap) {
            return stencil.template read<decltype(inner)::value>(tap, source, channels.plane,
                                                                 input.stride);
          });
          destination.template write_sample<K>(channels.place, sample);
          channels.plane += Offset(input.channel_stride);
          channels.place += Offset(output.channel_stride);
          total += sample;
        }
      });
      return isnan(total);
    });
  });
}

// The background must only mark undefined points.
template <class Real, class K>
__global__ void __launch_bounds__(kPointThreads)
    copy_pixels(const __grid_constant__ MatrixLocator<Real> locator,
                const __grid_constant__ Tiling<Real> tiling, Image input, Image output,
                IndexOf<Real> chunk, int bytes, uint64_t fill, uint64_t nan) {
  using Offset = OffsetOf<Real>;
  const auto start = tiling.template first<K::kDims>();
  Column<Real, K>(locator, start).each_point(tiling, start, [&](const auto& spot, const auto& at) {
    const auto copy = [&]<class Unit>(Unit) {
      const Unit* source = input.as<Unit>() + start.image * input.batch_stride;
      Unit* destination = output.as<Unit>() + start.image * output.batch_stride;
      const Unit outside = isnan(at.stencil.background) ? nan : fill;
      Channels<Real> channels(input, output, chunk, spot);
      channels.plane += at.stencil.offset({}, input.stride);
#pragma unroll 1
      for (auto left = channels.count; left > 0; --left) {
        *shifted(destination, channels.place) =
            at.stencil.inside({}) ? fetch(shifted(source, channels.plane)) : outside;
        channels.plane += Offset(input.channel_stride);
        channels.place += Offset(output.channel_stride);
      }
    };
    if (bytes <= 2) return bytes == 1 ? copy(std::uint8_t{}) : copy(std::uint16_t{});
    bytes == 4 ? copy(std::uint32_t{}) : copy(uint64_t{});
  });
}

template <class Real>
void copy_nearest(const Context& context, const Warp& call) {
  MatrixLocator<Real> locator(call);
  locator.domain.fill = 0, locator.domain.nan = NAN;
  const auto tiling = tiling_of<Real>(context, call, kMostRounds);
  const int64_t chunk = channel_chunk(output_of(call), device_of(context).resident_threads, 1);
  with_kind<Mode::nearest>(call.dims, call.mode, [&]<class K>(K) {
    launch(context, copy_pixels<Real, K>, tiling.grid(call.input.channels, chunk), locator, tiling,
           call.input, call.output, chunk, size_of(call.input.dtype), call.fill_bits,
           call.nan_bits);
  });
}

}  // namespace

void sample_points(const Context& context, const Warp& call) {
  if (call.mode == Mode::nearest) {
    const auto copy = call.coordinate == DType::f32 ? copy_nearest<float> : copy_nearest<double>;
    return copy(context, call);
  }
  with_kernel(call, [&]<class T, class Real, class K>(T, Real, K) {
    if constexpr (K::kMode != Mode::linear || sizeof(Real) == 8) {
      const int64_t chunk =
          channel_chunk(output_of(call), 2 * device_of(context).resident_threads, 1);
      const auto tiling =
          tiling_of<Real>(context, call, K::kDims == 3 ? 2 * kMostRounds : kMostRounds);
      launch(context, interpolate<T, Real, K>, tiling.grid(call.input.channels, chunk),
             MatrixLocator<Real>(call), tiling, call.input, call.output, chunk);
    }
  });
}

}  // namespace pyops::cuda::warp
