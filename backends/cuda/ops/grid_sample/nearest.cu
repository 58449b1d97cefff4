// Nearest sampling, which moves bits. A thread copies one point's channels, in 16-byte words if
// they are consecutive on both sides. If there are still several of those, a warp shares them out.
#include <algorithm>

#include "cuda/ops/grid_sample/locator.cuh"
#include "cuda/ops/grid_sample/passes.hpp"
#include "cuda/sampling/pairs.cuh"

namespace pyops::cuda::grid {
namespace {

constexpr int kBatch = 3;  // the loads in flight together

PYOPS_INLINE bool goes_in_pairs(const Image& input, const Image& output) {
  return input.channel_stride == 1 && output.channel_stride == 1 &&
         input.channels >= kFewestPairedChannels;
}

// The whole warp calls this. A point outside has no `pixel`, and one that is not live no `sample`.
template <class Unit>
__device__ __forceinline__ void copy_in_pairs(const Unit* pixel, Unit* sample, int channels,
                                              bool undefined, Unit fill, Unit nan) {
  struct Move {
    Unit value, *to;
  };
  const unsigned undefined_lanes = __ballot_sync(kAllLanes, undefined);
  each_pair<kWarp>(
      channels,
      [&](Pair pair) {
        const Unit* const from = pair.take(pixel);
        Unit* const to = pair.take(sample);
        const Unit outside = undefined_lanes >> pair.lane & 1 ? nan : fill;
        return Move{from ? fetch(from + pair.channel) : outside, to ? to + pair.channel : nullptr};
      },
      [](const Move& move) {
        if (move.to) *move.to = move.value;
      });
}

template <class Unit, class Real, class K>
__global__ void __launch_bounds__(kPointThreads)
    copy_pixels(const __grid_constant__ GridLocator<Real> locator,
                const __grid_constant__ Tiling<Real> tiling, Image input, Image output,
                IndexOf<Real> chunk, Unit fill, Unit nan) {
  using Index = IndexOf<Real>;
  using Offset = OffsetOf<Real>;
  const Index first = blockIdx.y * chunk, channels = min(chunk, Index(input.channels) - first);
  const auto start = tiling.template first<K::kDims>();
  const Unit* source = input.as<Unit>() + start.image * input.batch_stride;
  Unit* destination = output.as<Unit>() + start.image * output.batch_stride;
  locator.template each_point<Any, K, true>(
      tiling, start, [&](const auto& spot, const auto& stencil) {
        Offset pixel = first * Offset(input.channel_stride) + stencil.offset({}, input.stride);
        Offset place =
            first * Offset(output.channel_stride) + spot.point * Offset(output.stride[0]);
        if (goes_in_pairs(input, output)) {
          return copy_in_pairs(stencil.inside({}) ? shifted(source, pixel) : nullptr,
                               spot.live ? shifted(destination, place) : nullptr, channels,
                               isnan(stencil.background), fill, nan);
        }
        if (!spot.live) return;
        const Unit outside = isnan(stencil.background) ? nan : fill;
        each_group<kBatch>(channels, [&](auto count) {
          Unit values[count];
          for (Unit& value : values) {
            value = stencil.inside({}) ? fetch(shifted(source, pixel)) : outside;
            pixel += Offset(input.channel_stride);
          }
          for (const Unit& value : values) {
            *shifted(destination, place) = value;
            place += Offset(output.channel_stride);
          }
        });
      });
}

Image in_words(Image image, int count) {
  image.channels /= count, image.batch_stride /= count;
  for (int64_t& stride : image.stride) stride /= count;
  return image;
}

template <class Unit>
Unit repeated(uint64_t bits, int bytes) {
  Unit unit{};
  for (int at = 0; at < int{sizeof unit}; at += bytes) {
    std::copy_n(reinterpret_cast<const char*>(&bits), bytes, reinterpret_cast<char*>(&unit) + at);
  }
  return unit;
}

template <class Unit, class Real>
void launch_copy(const Context& context, const GridSample& call) {
  auto locator = locator_of<Real>(call);
  // The background then only marks undefined points.
  locator.domain.fill = 0, locator.domain.nan = NAN;
  const Tiling<Real> tiling(output_of(call), kPointThreads, kWarp,
                            rounds_for(context, output_of(call), call.mode));
  constexpr int kPairedBytes = 128;
  // Blocks that shared a pixel would each write parts of its sectors.
  const int unit = goes_in_pairs(call.input, call.output)
                       ? std::max<int>(kPairedBytes / sizeof(Unit), kFewestPairedChannels)
                       : kBatch;
  const int64_t chunk = channel_chunk(output_of(call), device_of(context).resident_threads, unit);
  const int bytes = size_of(call.input.dtype);
  with_kind<Mode::nearest>(call.dims, call.mode, [&]<class K>(K) {
    launch(context, copy_pixels<Unit, Real, K>, tiling.grid(call.input.channels, chunk), locator,
           tiling, call.input, call.output, chunk, repeated<Unit>(call.fill_bits, bytes),
           repeated<Unit>(call.nan_bits, bytes));
  });
}

}  // namespace

void copy_nearest(const Context& context, const GridSample& call) {
  const int count = kPackBytes / size_of(call.input.dtype);
  const bool single = call.coordinate == DType::f32;
  if (single && is_in_packs(call.input, count) && is_in_packs(call.output, count)) {
    GridSample packed = call;
    packed.input = in_words(call.input, count), packed.output = in_words(call.output, count);
    return launch_copy<Word<kPackBytes>, float>(context, packed);
  }
  with_type<std::uint8_t, std::uint16_t, std::uint32_t, uint64_t>(
      bits_dtype(call.input.dtype), [&]<class Unit>(Unit) {
        single ? launch_copy<Unit, float>(context, call) : launch_copy<Unit, double>(context, call);
      });
}

}  // namespace pyops::cuda::grid
