// The gradient of the coordinates. The loop over channels only sums upstream gradient times pixel,
// for each tap of each point, with interpolate.cpp's three ways of reading. Weights and slopes are
// applied to those sums afterwards, once a point.
//
// A group has a vector of sums for each tap, and then one of the upstream gradient alone.
#include "cpu/primitives/carries.hpp"
#include "cpu/sampling/fetch.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/sweep.hpp"

namespace pyops::cpu::sampling {
namespace {

struct Job {
  const Sampler& sampler;
  const SampledImage& sampled;
  const Footprint& footprint;
  const Image& upstream;
  const SlopeSink& sink;
};

// ---- A point in each lane ----

// Long sums carry (carries.hpp). The carried parts follow the last group's sums in the scratch.
bool has_long_sums(const Image& input) {
  return !input.channels_last() && input.channels > kShortSum;
}

// A kSide of 1 takes the slots one by one, wherever they lie.
template <int kSide, class T, class Real = SumType<T>>
void sum_planes(const Job& job, const Located<Real>& tile, Vec<Real>* all_sums) {
  using V = Vec<Real>;
  const Image& input = job.sampled.image();
  const Footprint& footprint = job.footprint;
  const Strip upstream = strip_of(job.upstream, tile.batch, tile.first);
  const int64_t ahead = job.sampled.lookahead(footprint, tile.origins), taps = footprint.taps;
  alignas(kVectorBytes) T packed[kLargestTile];
  Real* const running = reinterpret_cast<Real*>(all_sums);
  const int64_t count = tile.groups.size() * (taps + 1) * V::kSize;
  for (int64_t c = 0; c < input.channels; ++c) {
    if (c > 0 && c % kShortSum == 0) carry(running, running + count, count, c == kShortSum);
    const T* plane = job.sampled.data<T>(tile.batch) + c * input.channel_stride;
    const T* gradients = upstream.array.as<T>() + c * upstream.channel_stride;
    if (upstream.pixel_stride != 1) {
      for (int p = 0; p < tile.count; ++p) packed[p] = gradients[p * upstream.pixel_stride];
      gradients = packed;
    }
    V* sums = all_sums;
    for (const Group<Real>& group : tile.groups) {
      prefetch_blocks<kPlanePointsPerLine>(plane, group, ahead);
      prefetch<2>(gradients + group.first, tile.count);
      const V gradient = group.count == V::kSize ? V::load(gradients + group.first)
                                                 : V::load(gradients + group.first, group.count);
      const auto add = [&](V& sum, V value) { sum = fma(gradient, value, c ? sum : V(0)); };
#pragma GCC unroll 1
      for (int64_t t = 0; t < taps; t += 2 * kSide) {
        if constexpr (kSide == 1) {
          const auto [first, second] = fetch_taps(plane, footprint.tap + t, group);
          add(sums[t], first), add(sums[t + 1], second);
        } else {
          V values[2][kSide];
          fetch_rows(plane, footprint.tap + t, group, values);
          unroll<2 * kSide>([&](int i) { add(sums[t + i], values[i / kSide][i % kSide]); });
        }
      }
      if (!group.whole) add(sums[taps], V(1));
      sums += taps + 1;
    }
  }
  if (has_long_sums(input)) add_carried(running, running + count, count);
}

// ---- Channels in the lanes ----

// Points whose upstream quads are read at a time: few enough for their prefetches not to queue.
constexpr int kQuadRun = 64;

template <class T>
void sum_quads(const Job& job, const Located<float>& tile, Vec<float>* sums) {
  using V = Vec<float>;
  const Footprint& footprint = job.footprint;
  const T* image = job.sampled.data<T>(tile.batch);
  const Strip upstream = strip_of(job.upstream, tile.batch, tile.first);
  const int channels = static_cast<int>(job.sampler.input.channels);
  const int64_t ahead = job.sampled.lookahead(footprint, tile.origins);
  const auto is_channel = (V::Index::iota() & (kQuad - 1)) < channels;
  alignas(kVectorBytes) float buffer[kQuadRun * kQuad + V::kSize] = {};
  tile.for_each_run(kQuadRun, [&](auto groups, Range points) {
    read_pixels(upstream.from(0, points.begin),
                Pixels<float>{buffer, channels, kQuad, points.size()});
    for (const Group<float>& group : groups) {
      prefetch_blocks<kQuadsPerLine<T>>(image, group, ahead);
      V gradients[kQuad];
      const float* own = buffer + (group.first - points.begin) * kQuad;
      unroll<kQuad>([&](int j) { gradients[j] = V::load(own + j * V::kSize); });
      for (int t = 0; t < footprint.taps; t += 2) {
        V products[2][kQuad];
        unroll<kQuad>([&](int j) __attribute__((always_inline)) {
          const auto [first, second] =
              fetch_quads(image, footprint.tap + t, origins_of(group) + j * kQuadsPerVector);
          products[0][j] = select(is_channel, first * gradients[j], V(0));
          products[1][j] = select(is_channel, second * gradients[j], V(0));
        });
        *sums++ = reduce_quads(products[0]);
        *sums++ = reduce_quads(products[1]);
      }
      if (!group.whole) *sums = reduce_quads(gradients);
      ++sums;
    }
  });
}

// A batch of taps shares the loads of the upstream gradient.
template <class T, class Real>
[[gnu::noinline]] void sum_group(const PixelView<T> sampled, const Footprint& footprint,
                                 const Group<Real>& group, const Pixels<Real> upstream,
                                 Vec<Real>* sums) {
  using V = Vec<Real>;
  const int whole = upstream.channels / V::kSize * V::kSize, rest = upstream.channels - whole;
  const int count = group.count;
  const auto in_rest = V::first(rest);
  V products[kTapBatch][V::kSize];
  if (count < V::kSize) std::memset(static_cast<void*>(products), 0, sizeof products);

  for (int t = 0; t < footprint.taps; t += kTapBatch) {
    const T* taps[kTapBatch];
    unroll<kTapBatch>([&](int k) { taps[k] = sampled.image + footprint.tap[t + k].offset; });
    for (int p = 0; p < count; ++p) {
      const int64_t origin = group.origin[p];
      V dots[kTapBatch] = {};
      const auto add = [&](int64_t c, const auto& load) __attribute__((always_inline)) {
        if (t == 0) prefetch<2>(sampled.image, origin + c + sampled.ahead);
        const V gradient = V::load(upstream.data + p * upstream.pitch + c);
        unroll<kTapBatch>(
            [&](int k) { dots[k] = fma(gradient, load(taps[k] + origin + c), dots[k]); });
      };
      for (int c = 0; c < whole; c += V::kSize) add(c, [](const T* at) { return V::load(at); });
      if (rest && origin <= sampled.last_safe_origin) {
        add(whole, [&](const T* at) { return select(in_rest, V::load(at), V(0)); });
      } else if (rest) {
        add(whole, [&](const T* at) { return V::load(at, rest); });
      }
      unroll<kTapBatch>([&](int k) { products[k][p] = dots[k]; });
    }
#pragma GCC unroll 1
    for (int k = 0; k < kTapBatch; ++k) {
      V rows[V::kSize];
      unroll<V::kSize>([&](int p) { rows[p] = products[k][p]; });
      sums[t + k] += reduce_sums(rows);
    }
  }
}

template <class Real>
[[gnu::noinline]] Vec<Real> sum_channels(const Pixels<Real> pixels) {
  using V = Vec<Real>;
  V totals = 0;
  for (int p = 0; p < pixels.count; ++p) {
    V total = 0;
    for (int c = 0; c < pixels.pitch; c += V::kSize) {
      total += V::load(pixels.data + p * pixels.pitch + c);
    }
    totals.raw[p] = reduce_sum(total);
  }
  return totals;
}

template <class T, class Real = SumType<T>>
void sum_pixels(const Job& job, const Located<Real>& tile, Vec<Real>* all_sums) {
  const SampledImage& sampled = job.sampled;
  const Footprint& footprint = job.footprint;
  if constexpr (std::is_same_v<Real, float>) {
    if (sampled.has_quads(footprint, tile.origins)) return sum_quads<T>(job, tile, all_sums);
  }
  constexpr int kWidth = kLanes<Real>;
  const Strip upstream = strip_of(job.upstream, tile.batch, tile.first);
  PixelView<T> from = sampled.pixels<T>(footprint, tile);
  alignas(kVectorBytes) Real buffer[kStagedValues];
  std::fill_n(all_sums, tile.groups.size() * (footprint.taps + 1), Vec<Real>(0));
  const int64_t all = sampled.image().channels;
  for (int64_t c = 0; c < all; c += sampled.chunk()) {
    const int channels = static_cast<int>(std::min<int64_t>(sampled.chunk(), all - c));
    const int pitch = round_up(channels, kWidth);
    from.image = sampled.data<T>(tile.batch) + c;
    Vec<Real>* sums = all_sums;
    tile.for_each_run(kLanes<float>, [&](auto groups, Range points) {
      read_pixels(upstream.from(c, points.begin),
                  Pixels<Real>{buffer, channels, pitch, points.size()});
      for (const Group<Real>& group : groups) {
        const Pixels<Real> own{buffer + (group.first - points.begin) * pitch, channels, pitch,
                               group.count};
        sum_group(from, footprint, group, own, sums);
        if (!group.whole && job.sampler.fill != 0) sums[footprint.taps] += sum_channels(own);
        sums += footprint.taps + 1;
      }
    });
  }
}

// ---- From the sums to the gradient ----

// Contracts the first kAxes axes of `sums`. Element a of the result has the slope of axis a in the
// place of its weight, and element kAxes has weights alone.
template <int kAxes, int kSide, bool kSkipsZeros, class Real>
PYOPS_INLINE auto contract(const Group<Real>& group, const Vec<Real>* sums) {
  std::array<Vec<Real>, kAxes + 1> result{};
  if constexpr (kAxes == 0) {
    result[0] = *sums;
  } else {
    constexpr int kAxis = kAxes - 1, kStride = kAxis == 0 ? 1 : kAxis == 1 ? kSide : kSide * kSide;
    const auto add = [&](int k) __attribute__((always_inline)) {
      const auto inner = contract<kAxis, kSide, kSkipsZeros>(group, sums + k * kStride);
      const Vec<Real> weight = group.weight[kAxis][k], slope = group.slope[kAxis][k];
      const auto term = [&](int a, Vec<Real> factor) __attribute__((always_inline)) {
        return kSkipsZeros ? needed(factor, inner[a]) : inner[a];
      };
      for (int a = 0; a < kAxis; ++a) result[a] = fma(term(a, weight), weight, result[a]);
      // Not fused, so that equal neighbours cancel exactly.
      result[kAxis] += term(kAxis, slope) * slope;
      result[kAxes] = fma(term(kAxis, weight), weight, result[kAxes]);
    };
    if constexpr (kStride < 4) {
      unroll<kSide>(add);
    } else {
#pragma GCC unroll 1
      for (int k = 0; k < kSide; ++k) add(k);
    }
  }
  return result;
}

template <int kDims, int kSide, class Real>
[[gnu::noinline]] auto contract_around_holes(const Group<Real>& group, const Vec<Real>* sums) {
  return contract<kDims, kSide, true>(group, sums);
}

template <int kDims, int kSide, class Real>
void write_gradient(const Job& job, const Located<Real>& tile, Vec<Real>* sums) {
  using V = Vec<Real>;
  const Footprint& footprint = job.footprint;
  alignas(kVectorBytes) Real buffer[kLargestTile * kDims];
  V total[kDims] = {};
  for (const Group<Real>& group : tile.groups) {
    V points[kDims];
    const auto take = [&](const auto& piece) __attribute__((always_inline)) {
      unroll<kDims>([&](int a) { points[a] = piece[a]; });
    };
    take(contract<kDims, kSide, false>(group, sums));
    if (has_nan(kDims == 2 ? points[0] + points[1] : points[0] + points[1] + points[kDims - 1]))
        [[unlikely]] {
      take(contract_around_holes<kDims, kSide>(group, sums));
    }
    unroll<kDims>([&](int a) __attribute__((always_inline)) {
      if (!group.whole) {
        // Without a fill, the background's slope is 0 or NaN whatever comes from upstream.
        const V upstream = job.sampler.fill != 0 ? sums[footprint.taps] : V(1);
        const V slope = group.background_slope[a];
        points[a] += group.adds ? total[a] : select(slope != 0, slope * upstream, 0);
      }
      total[a] = points[a];
    });
    interleave(points);
    for (int a = 0; a < kDims; ++a) points[a].store(buffer + group.first * kDims + a * V::kSize);
    sums += footprint.taps + 1;
  }
  job.sink(tile, {buffer, dtype_of<Real>()});
}

template <class Real>
using Kernel = void (*)(const Job&, const Located<Real>&, Vec<Real>*);

template <class Real>
Kernel<Real> choose_sums(const Job& job) {
  Kernel<Real> kernel = nullptr;
  const auto choose = [&]<class T>(T) {
    kernel = job.sampled.image().channels_last()  ? sum_pixels<T>
             : !has_adjacent_slots(job.footprint) ? sum_planes<1, T>
             : job.footprint.side == 2            ? sum_planes<2, T>
             : job.footprint.side == 4            ? sum_planes<4, T>
                                                  : sum_planes<1, T>;
  };
  if constexpr (std::is_same_v<Real, double>) {
    choose(double{});
  } else {
    with_type<float, Half, BFloat16>(job.sampled.image().dtype, choose);
  }
  return kernel;
}

template <class Real>
Kernel<Real> choose_writer(const Footprint& footprint) {
  const bool flat = footprint.dims == 2;
  if (footprint.side == 2) return flat ? write_gradient<2, 2, Real> : write_gradient<3, 2, Real>;
  if (footprint.side == 4) return flat ? write_gradient<2, 4, Real> : write_gradient<3, 4, Real>;
  return flat ? write_gradient<2, 6, Real> : write_gradient<3, 6, Real>;
}

// Whether an offset is a pixel's number times stride[0].
bool is_flat(const Image& image) {
  int64_t stride = image.stride[0];
  for (int a = 0; a < 3; stride *= image.size[a++]) {
    if (stride <= 0 || (image.size[a] > 1 && image.stride[a] != stride)) return false;
  }
  return true;
}

}  // namespace

void find_slopes(const Context& context, const Sampler& sampler, const Image& upstream,
                 const SlopeSink& sink, Reaches& reaches) {
  SampledImage sampled(context, sampler);
  const Locator locator(sampler, sampled.image(), true);
  const Job job{sampler, sampled, locator.footprint, upstream, sink};
  const Tiling tiling(sampler);
  const int64_t pitch = sampled.image().stride[0];
  reaches.found = reaches.tiles.get() && is_flat(sampled.image());
  with_type<float, double>(sum_dtype(sampler.input.dtype), [&]<class Real>(Real) {
    const Kernel<Real> sum = choose_sums<Real>(job), write = choose_writer<Real>(job.footprint);
    sweep<Real>(
        context, locator, sampled, (job.footprint.taps + 1) * (1 + has_long_sums(sampled.image())),
        [&](const Located<Real>& tile, Vec<Real>* sums) {
          sum(job, tile, sums);
          write(job, tile, sums);
          if (!reaches.found) return;
          reaches.tiles.get()[tile.batch * tiling.per_image + tile.first / tiling.tile_points] = {
              tile.origins.begin / pitch, (tile.origins.end - 1) / pitch + 1};
        });
  });
}

}  // namespace pyops::cpu::sampling
