// Interpolation. Planes are sampled with a point in each lane, one plane at a time for a whole
// tile. Channels-last images are sampled with the channels in the lanes, so that a tap is a plain
// load: several points to a vector if there are four channels at most, and else one point at a
// time. A SampledImage may copy planes into such an image. Results are staged in the L1 cache, and
// leave it in whole lines.
//
// All three multiply every tap, and repeat a sum without the taps of weight 0 if it comes out NaN.
#include "cpu/sampling/fetch.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/sweep.hpp"

namespace pyops::cpu::sampling {
namespace {

struct Job {
  const SampledImage& sampled;
  const Footprint& footprint;
  const Image& output;
};

// ---- A point in each lane ----

// Needs adjacent slots, and lets a NaN or an infinity of weight 0 through.
template <int kSide, class T, class Real>
PYOPS_INLINE Vec<Real> blend_rows(const T* plane, const Footprint& footprint,
                                  const Group<Real>& group) {
  using V = Vec<Real>;
  const Footprint::Tap* tap = footprint.tap;
  V volume = 0;
#pragma GCC unroll 1
  for (int z = 0; z < kSide; ++z) {
    V slice = 0;
#pragma GCC unroll 1
    for (int y = 0; y < kSide; y += 2, tap += 2 * kSide) {
      V values[2][kSide];
      fetch_rows(plane, tap, group, values);
      unroll<2>([&](int r) __attribute__((always_inline)) {
        V row = values[r][0] * group.weight[0][0];
        for (int x = 1; x < kSide; ++x) row = fma(values[r][x], group.weight[0][x], row);
        slice = fma(row, group.weight[1][y + r], slice);
      });
    }
    if (footprint.dims == 2) return slice;
    volume = fma(slice, group.weight[2][z], volume);
  }
  return volume;
}

template <class T, class Real>
[[gnu::noinline]] Vec<Real> blend_taps(const T* plane, const Footprint& footprint,
                                       const Group<Real>& group) {
  Vec<Real> sums[2] = {0, 0};
  for (int t = 0; t < footprint.taps; t += 2) {
    const auto [first, second] = fetch_taps(plane, footprint.tap + t, group);
    for (int i = 0; i < 2; ++i) {
      const Vec<Real> weight = group.tap_weight(footprint, t + i);
      sums[i] = fma(needed(weight, i ? second : first), weight, sums[i]);
    }
  }
  return sums[0] + sums[1];
}

template <int kSide, class T, class Real = SumType<T>>
void sample_planes(const Job& job, const Located<Real>& tile) {
  using V = Vec<Real>;
  const Image& input = job.sampled.image();
  const Footprint& footprint = job.footprint;
  const Strip output = strip_of(job.output, tile.batch, tile.first);
  const bool adjacent = has_adjacent_slots(footprint);
  const int64_t ahead = job.sampled.lookahead(footprint, tile.origins);
  alignas(kVectorBytes) Real results[kLargestTile];
  for (int64_t c = 0; c < input.channels; ++c) {
    const T* plane = job.sampled.data<T>(tile.batch) + c * input.channel_stride;
    for (const Group<Real>& group : tile.groups) {
      prefetch_blocks<kPlanePointsPerLine>(plane, group, ahead);
      V sum = adjacent ? blend_rows<kSide>(plane, footprint, group) : V(Real(NAN));
      if (has_nan(sum)) [[unlikely]] {
        sum = select(sum == sum, sum, blend_taps(plane, footprint, group));
      }
      if (!group.whole) sum += group.adds ? V::load(results + group.first) : group.background;
      sum.store(results + group.first);
    }
    write_pixels(Pixels<Real>{results, 1, 1, tile.count}, output.from(c, 0));
  }
}

// ---- Channels in the lanes ----

// Returns false, and stores nothing, if a sum is NaN and may have to be redone with kSkipsZeros.
template <bool kSkipsZeros, class T>
PYOPS_INLINE bool blend_quads(const T* image, const Footprint& footprint, const Group<float>& group,
                              float* results) {
  using V = Vec<float>;
  const bool whole = group.whole;
  V sums[kQuad];
  unroll<kQuad>([&]<class J>(J j) __attribute__((always_inline)) {
    sums[j] = whole        ? V(0)
              : group.adds ? V::load(results + j * V::kSize)
                           : spread_over_quads<J{}>(group.background);
  });
  for (int t = 0; t < footprint.taps; t += 2) {
    const Footprint::Tap* tap = footprint.tap + t;
    const V weights[] = {group.tap_weight(footprint, t), group.tap_weight(footprint, t + 1)};
    unroll<kQuad>([&]<class J>(J j) __attribute__((always_inline)) {
      const auto [first, second] = fetch_quads(image, tap, origins_of(group) + j * kQuadsPerVector);
      const auto add = [&](V value, V weight) __attribute__((always_inline)) {
        sums[j] = fma(kSkipsZeros ? needed(weight, value) : value, weight, sums[j]);
      };
      add(first, spread_over_quads<J{}>(weights[0]));
      add(second, spread_over_quads<J{}>(weights[1]));
    });
  }
  if constexpr (!kSkipsZeros && is_floating(dtype_of<T>())) {
    if (has_nan((sums[0] + sums[1]) + (sums[2] + sums[3]))) return false;
  }
  unroll<kQuad>([&](int j) { sums[j].store(results + j * V::kSize); });
  return true;
}

template <class T>
[[gnu::noinline]] void redo_quads(const T* image, const Footprint& footprint,
                                  const Group<float>& group, float* results) {
  blend_quads<true>(image, footprint, group, results);
}

template <class T>
void sample_quads(const Job& job, const Located<float>& tile) {
  const Footprint& footprint = job.footprint;
  const T* image = job.sampled.data<T>(tile.batch);
  const int64_t ahead = job.sampled.lookahead(footprint, tile.origins);
  alignas(kVectorBytes) float results[kLargestTile * kQuad + kLanes<float>];
  for (const Group<float>& group : tile.groups) {
    prefetch_blocks<kQuadsPerLine<T>>(image, group, ahead);
    float* own = results + group.first * kQuad;
    if (!blend_quads<false>(image, footprint, group, own)) [[unlikely]] {
      redo_quads(image, footprint, group, own);
    }
  }
  const Image& output = job.output;
  write_pixels(Pixels<float>{results, static_cast<int>(output.channels), kQuad, tile.count},
               strip_of(output, tile.batch, tile.first));
}

// One tap's share of a pixel, with no read past its channels.
template <class T, class Real>
[[gnu::noinline]] void add_pixel(const T* pixel, Real weight, int channels, Real* sums) {
  using V = Vec<Real>;
  for_each_vector<V::kSize>(channels, [&](int64_t c, auto... tail) {
    fma(V::load(pixel + c, tail...), V(weight), V::load(sums + c)).store(sums + c);
  });
}

// Redoes those of some `points` that have a NaN. They are no pieces beyond a seam.
template <class T, class Real>
[[gnu::noinline]] void redo_pixels(const T* image, const Footprint& footprint,
                                   const Group<Real>& group, unsigned points,
                                   const Pixels<Real> staged) {
  using V = Vec<Real>;
  for (; points; points &= points - 1) {
    const int p = std::countr_zero(points);
    Real* sums = staged.data + p * staged.pitch;
    V total = 0;
    for (int c = 0; c < staged.pitch; c += V::kSize) total += V::load(sums + c);
    if (!has_nan(total)) continue;
    std::fill_n(sums, staged.pitch, group.background[p]);
    for (int t = 0; t < footprint.taps; ++t) {
      const Real weight = group.tap_weight(footprint, t)[p];
      const T* pixel = image + group.origin[p] + footprint.tap[t].offset;
      if (weight != 0) add_pixel(pixel, weight, staged.channels, sums);
    }
  }
}

template <class T, class Real>
[[gnu::noinline]] void blend_pixels(const PixelView<T> sampled, const Footprint& footprint,
                                    const Group<Real>& group, const Pixels<Real> staged) {
  using V = Vec<Real>;
  const int channels = staged.channels, pitch = staged.pitch;
  auto has_zero = V::first(0);
  for (int t = 0; t < footprint.taps; t += kTapBatch) {
    const Footprint::Tap* tap = footprint.tap + t;
    alignas(kVectorBytes) Real weights[kTapBatch][V::kSize];
    const T* taps[kTapBatch];
    unroll<kTapBatch>([&](int k) {
      const V weight = group.tap_weight(footprint, t + k);
      has_zero = has_zero | (weight == 0);
      weight.store(weights[k]);
      taps[k] = sampled.image + tap[k].offset;
    });
    const bool starts = t == 0 && !group.adds;
    Real* sums = staged.data;
    for (int p = 0, count = group.count; p < count; ++p, sums += pitch) {
      const int64_t origin = group.origin[p];
      const V background = group.background[p];
      if (group.flags[p] || origin > sampled.last_safe_origin) [[unlikely]] {
        for (int c = 0; starts && c < pitch; c += V::kSize) background.store(sums + c);
        for (int k = 0; k < kTapBatch; ++k) {
          if (weights[k][p] != 0) add_pixel(taps[k] + origin, weights[k][p], channels, sums);
        }
        continue;
      }
      V weight[kTapBatch];
      unroll<kTapBatch>([&](int k) { weight[k] = weights[k][p]; });
      for (int64_t c = 0; c < pitch; c += V::kSize) {
        if (t == 0) prefetch<2>(sampled.image, origin + c + sampled.ahead);
        V sum = starts ? background : V::load(sums + c);
        unroll<kTapBatch>([&](int k) { sum = fma(V::load(taps[k] + origin + c), weight[k], sum); });
        sum.store(sums + c);
      }
    }
  }
  const unsigned suspects = (has_zero & (group.flags == 0) & V::first(group.count)).bits();
  if (suspects) redo_pixels(sampled.image, footprint, group, suspects, staged);
}

template <class T, class Real = SumType<T>>
void sample_pixels(const Job& job, const Located<Real>& tile) {
  const SampledImage& sampled = job.sampled;
  if constexpr (std::is_same_v<Real, float>) {
    if (sampled.has_quads(job.footprint, tile.origins)) return sample_quads<T>(job, tile);
  }
  constexpr int kWidth = kLanes<Real>;
  const Strip output = strip_of(job.output, tile.batch, tile.first);
  PixelView<T> from = sampled.pixels<T>(job.footprint, tile);
  alignas(kVectorBytes) Real buffer[kStagedValues];
  const int64_t all = sampled.image().channels;
  for (int64_t c = 0; c < all; c += sampled.chunk()) {
    const int channels = static_cast<int>(std::min<int64_t>(sampled.chunk(), all - c));
    const int pitch = round_up(channels, kWidth);
    from.image = sampled.data<T>(tile.batch) + c;
    tile.for_each_run(kStagedValues / pitch / kWidth * kWidth, [&](auto groups, Range points) {
      for (const Group<Real>& group : groups) {
        Real* own = buffer + (group.first - points.begin) * pitch;
        blend_pixels(from, job.footprint, group, Pixels<Real>{own, channels, pitch});
      }
      write_pixels(Pixels<Real>{buffer, channels, pitch, points.size()},
                   output.from(c, points.begin));
    });
  }
}

template <class Real>
auto choose_kernel(const Job& job) {
  using std::int16_t, std::int8_t, std::uint16_t, std::uint8_t;
  void (*kernel)(const Job&, const Located<Real>&) = nullptr;
  const Image& image = job.sampled.image();
  const auto choose = [&]<class T>(T) {
    kernel = image.channels_last()     ? sample_pixels<T>
             : job.footprint.side == 2 ? sample_planes<2, T>
             : job.footprint.side == 4 ? sample_planes<4, T>
                                       : sample_planes<6, T>;
  };
  if constexpr (std::is_same_v<Real, double>) {
    choose(double{});
  } else {
    with_type<float, Half, BFloat16, uint8_t, int8_t, uint16_t, int16_t>(image.dtype, choose);
  }
  return kernel;
}

}  // namespace

void interpolate(const Context& context, const Sampler& sampler, const Image& output) {
  SampledImage sampled(context, sampler);
  const Locator locator(sampler, sampled.image(), false);
  const Job job{sampled, locator.footprint, output};
  const auto sample = [&]<class Real>(Real) {
    const auto kernel = choose_kernel<Real>(job);
    sweep<Real>(context, locator, sampled, 0,
                [&](const auto& tile, Vec<Real>*) { kernel(job, tile); });
  };
  sampler.input.dtype == DType::f64 ? sample(double{}) : sample(float{});
}

}  // namespace pyops::cpu::sampling
