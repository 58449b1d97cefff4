// Interpolation with a thread for each point, which locates it once and walks the channels.
//
// Where points are smooth, neighbouring threads read neighbouring pixels, so the image is read in
// place and about once. What bounds the kernel is then instructions and loads in flight: warps away
// from the edges skip all bounds checks, several channels are loaded before the first is used, and
// the next round's pixels are asked for early.
#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"

namespace pyops::cuda::grid {
namespace {

// How many elements further on a thread will probably read in its next round, or 0 if that is not
// known. Where the output has the input's size, smooth points move down both at the same pace.
unsigned forecast(const GridSample& call, int64_t point_step) {
  const Image& input = call.input;
  const bool rows_abut = input.stride[0] == 1 && input.stride[1] == input.size[0];
  return rows_abut && std::equal(call.size, call.size + 3, input.size) ? point_step : 0;
}

// kLone is for a 2-D image with one channel. Its threads have too few loads in flight to hide
// memory, but need fewer registers, so that more of them can run. Such images come in
// large batches with a few points each, so a thread may go on to another image.
template <class T, class Real, class K, bool kLone = false>
__global__ void __launch_bounds__(kPointThreads, kLone ? kMostResidentBlocks
                                                       : resident_blocks<Real, K>(Work::samples))
    sample_by_thread(const __grid_constant__ GridLocator<Real> locator,
                     const __grid_constant__ Tiling<Real> tiling, Image input, Image output,
                     IndexOf<Real> chunk, unsigned lead) {
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;
  const Index first = kLone ? 0 : blockIdx.y * chunk,
              channels = kLone ? 1 : min(chunk, Index(input.channels) - first);
  const auto start = tiling.template first<K::kDims>();
  locator.template each_point<T, K>(tiling, start, [&](const auto& spot, const auto& located) {
    const Index image = kLone ? spot.image : start.image;
    const Picture<T, Real> source(input, image), destination(output, image);
    with_access<T, kMostSampledTaps>(located, input, [&](auto stencil, auto inner) {
      constexpr bool kMayHaveHoles = !std::is_integral_v<T>;
      if constexpr (kMayHaveHoles && !inner) stencil = stencil.pruned();
      Offset plane = first * Offset(input.channel_stride);
      Offset place = first * Offset(output.channel_stride) + spot.point * Offset(output.stride[0]);
      if (inner && K::kTaps == 4 && lead != 0) {
        const Offset later = stencil.offset({}, input.stride) + lead;
        // A point that reads far from its own place is probably one of many that are scattered.
        const Offset pixels = input.size[1] * input.stride[1];
        const bool near = later - lead - spot.point + pixels / 16 < pixels / 8;
        const Index ahead = near && later < pixels ? channels : 0;
#pragma unroll 1
        for (Index c = 0; c < ahead; ++c)
          source.prefetch(plane + c * Offset(input.channel_stride) + later);
      }
      Real total = 0;
      each_group<kTogether<T, Real, K>>(channels, [&](auto count) {
        Real samples[count];
#pragma unroll
        for (Real& sample : samples) {
          sample = stencil.template sample<inner>([&](auto tap) {
            return stencil.template read<inner>(tap, source, plane, input.stride);
          });
          plane += Offset(input.channel_stride);
        }
        for (const Real sample : samples) {
          destination.template write_sample<K>(place, sample);
          place += Offset(output.channel_stride);
          total += sample;
        }
      });
      return kMayHaveHoles && isnan(total);
    });
  });
}

template <class T, class Real, class K>
void queue_samples(const Context& context, const GridSample& call) {
  const Output output = output_of(call);
  const int64_t threads = 2 * device_of(context).resident_threads;
  const int64_t chunk = channel_chunk(output, threads, kTogether<T, Real, K>);
  auto* const general = sample_by_thread<T, Real, K>;
  auto* kernel = general;
  if constexpr (kTogether<T, Real, K> > 1 && !std::is_integral_v<T>) {
    if (call.input.channels == 1) kernel = sample_by_thread<T, Real, K, true>;
  }
  // A cubic volume has too few warps to hide the load of the coordinates, but for a second point.
  const bool pairs = K::kTaps == 64 && output.batch * output.points() >= threads;
  const Tiling<Real> tiling(output, kPointThreads, K::kTileWidth,
                            pairs ? 2 : rounds_for(context, output, call.mode), kernel != general);
  launch(context, kernel, tiling.grid(call.input.channels, chunk), locator_of<Real>(call), tiling,
         call.input, call.output, chunk, forecast(call, tiling.point_step()));
}

// Kernels that serve splines too are a tenth slower in 2-D, so Keys' kernel has its own there.
template <class K>
void queue_cubic(const Context& context, const GridSample& call) {
  const DType dtype = call.input.dtype;
  if (call.coordinate == DType::f64) {  // as NumPy makes them, whatever the image
    if (dtype == DType::f32) return queue_samples<float, double, K>(context, call);
    if (dtype == DType::f64) return queue_samples<double, double, K>(context, call);
    return queue_samples<Any, double, K>(context, call);
  }
  if constexpr (K::kDims == 2) {
    if (call.order == 0 && is_floating(dtype)) {
      return with_type<float, Half, BFloat16>(dtype, [&]<class T>(T) {
        queue_samples<T, float, Kind<2, Mode::cubic, false>>(context, call);
      });
    }
  }
  dtype == DType::f32 ? queue_samples<float, float, K>(context, call)
                      : queue_samples<Any, float, K>(context, call);
}

template <class K>
void queue_others(const Context& context, const GridSample& call) {
  const auto queue = [&]<class T, class Real>(T, Real) {
    queue_samples<T, Real, K>(context, call);
  };
  const DType dtype = call.input.dtype;
  if (is_floating(dtype) || call.coordinate == DType::f64) {
    return with_floating_kernel<K>(dtype, call.coordinate, queue);
  }
  if constexpr (K::kMode == Mode::linear) {
    if (dtype != DType::i8) {
      return with_type<std::uint8_t, std::uint16_t, std::int16_t>(
          dtype, [&](auto type) { queue(type, float{}); });
    }
  }
  queue(Any{}, float{});
}

}  // namespace

void sample_points(const Context& context, const GridSample& call) {
  with_kind<Mode::cubic>(call.dims, call.mode, [&]<class K>(K) { queue_cubic<K>(context, call); });
  with_kind<Mode::linear, Mode::quintic>(call.dims, call.mode,
                                         [&]<class K>(K) { queue_others<K>(context, call); });
}

}  // namespace pyops::cuda::grid
