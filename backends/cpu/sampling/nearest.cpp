// Sampling under `nearest`, which copies bits, and so needs a kernel only for each size of element.
#include "cpu/primitives/gather.hpp"
#include "cpu/sampling/fetch.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/sweep.hpp"

namespace pyops::cpu::sampling {
namespace {

struct Job {
  const SampledImage& sampled;
  const Footprint& footprint;
  const Image& output;
  FillBits bits;
};

// Shorter pixels are copied by element, which beats a call of memcpy.
constexpr int64_t kLongPixelBytes = 32;

// Of a group's results, which are `step` apart, replaces those of points that touch no pixel.
template <class T>
[[gnu::noinline]] void replace_outside(const Group<float>& group, T fill, T nan, T* run,
                                       int64_t step) {
  for (unsigned left = (group.flags != 0).bits(); left; left &= left - 1) {
    const int p = std::countr_zero(left);
    run[p * step] = group.flags[p] & kUndefined ? nan : fill;
  }
}

// A group's results in one plane.
template <class T>
PYOPS_INLINE void copy_group(const Group<float>& group, const T* plane, T fill, T nan, T* run) {
  if constexpr (sizeof(T) <= sizeof(int32_t)) {
    using Bits = Vec<int32_t>;
    if (!group.whole) {
      const Bits outside = select((group.flags & kUndefined) == 0, Bits(fill), Bits(nan));
      return select(group.flags == 0, load_each<Bits>(plane, group.origin), outside).store(run);
    }
  }
  unroll<Group<float>::kPoints>([&](int p) { run[p] = plane[group.origin[p]]; });
  if (!group.whole) replace_outside(group, fill, nan, run, 1);
}

template <class T>
void copy_tile(const Job& job, const Located<float>& tile) {
  using G = Group<float>;
  const Image& input = job.sampled.image();
  const T* image = job.sampled.data<T>(tile.batch);
  const Strip output = strip_of(job.output, tile.batch, tile.first);
  const int64_t channels = input.channels;
  const T fill = static_cast<T>(job.bits.fill), nan = static_cast<T>(job.bits.nan);
  const auto outside = [&](int flags) { return flags & kUndefined ? nan : fill; };

  if (input.channels_last() && channels * int64_t{sizeof(T)} >= kLongPixelBytes) {
    for (const G& group : tile.groups) {
      for (int p = 0; p < group.count; ++p) {
        T* pixel = output.array.as<T>() + (group.first + p) * output.pixel_stride;
        group.flags[p] ? std::fill_n(pixel, channels, outside(group.flags[p]))
                       : std::copy_n(image + group.origin[p], channels, pixel);
      }
    }
    return;
  }
  // A run of the result is one plane, or all channels.
  const int64_t step = input.channels_last() ? channels : 1;
  const int64_t ahead = job.sampled.lookahead(job.footprint, tile.origins);
  alignas(kVectorBytes) T staged[kLargestTile * kLongPixelBytes / sizeof(T)];
  // Whole groups can go straight to a result that is not streamed.
  const bool direct = !output.streamed && tile.count % G::kPoints == 0;
  for (int64_t first = 0; first < channels; first += step) {
    T* const destination = output.from(first, 0).array.template as<T>();
    T* const results = direct ? destination : staged;
    for (int64_t c = 0; c < step; ++c) {
      const T* plane = image + (first + c) * input.channel_stride;
      for (const G& group : tile.groups) {
        prefetch_blocks<kPlanePointsPerLine>(plane, group, ahead);
        T* run = results + group.first * step + c;
        if (step == 1) {
          copy_group(group, plane, fill, nan, run);
          continue;
        }
        unroll<G::kPoints>([&](int p) { run[p * step] = plane[group.origin[p]]; });
        if (!group.whole) replace_outside(group, fill, nan, run, step);
      }
    }
    if (!direct) write_bytes(destination, staged, tile.count * step * sizeof(T), output.streamed);
  }
}

}  // namespace

void copy_nearest(const Context& context, const Sampler& sampler, const Image& output,
                  FillBits bits) {
  SampledImage sampled(context, sampler);
  const Locator locator(sampler, sampled.image(), false);
  const Job job{sampled, locator.footprint, output, bits};
  void (*kernel)(const Job&, const Located<float>&) = nullptr;
  with_type<std::uint8_t, std::uint16_t, std::uint32_t, uint64_t>(
      bits_dtype(output.dtype), [&]<class T>(T) { kernel = copy_tile<T>; });
  sweep<float>(context, locator, sampled, 0,
               [&](const auto& tile, Vec<float>*) { kernel(job, tile); });
}

}  // namespace pyops::cpu::sampling
