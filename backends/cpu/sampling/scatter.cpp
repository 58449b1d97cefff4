// The gradient of the image: a scatter, in which each task owns its destination.
//
// A task takes some channels of a band of consecutive pixels of one image. It sums them
// channels-last in a buffer that stays in the cache, so that a tap is one vector operation, and
// then writes its part of the result once. It visits only the tiles of points that reach its band.
// The order of a pixel's terms follows from the points alone, so the bits do not depend on how the
// work is split, and the split is free to suit the cache and the team.
//
// Where many points pile up, as in a corner under `border`, the sums carry (carries.hpp).
#include <cmath>

#include "cpu/primitives/carries.hpp"
#include "cpu/sampling/locator.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/pixels.hpp"
#include "runtime/carver.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::sampling {
namespace {

// Channels are added in units of 1, kQuad or kWideUnit, and a task has at most kMostChannels.
constexpr int kWideUnit = 16, kMostChannels = 64;
// Values of the upstream gradient that are read at a time. With more, prefetches would queue.
constexpr int kRunValues = 256;
// A band's share of the L2 cache. It should be this many blocks long, or its margins would matter.
constexpr int64_t kBandBytes = 512 << 10, kFewestSpans = 8;
// What it costs to locate a point and read its gradient, as a share of the cost of adding it.
constexpr double kVisitCost = 0.3;
// A further band must bring the time down to this share.
constexpr double kWorthwhile = 0.95;
// Each band looks at the reach of every tile, which must stay a small part of the work.
constexpr int64_t kMostBands = 512;
// Scratch that a thread may have whatever the size of the call.
constexpr int64_t kFreeBytes = 6 << 20;
// A block carries after about this many points with its origin. Its neighbours add terms too.
constexpr int kPointsPerCarry = kShortSum / 2;
// One point in this many is tallied.
constexpr unsigned kPointsPerTally = 32;

// How the result is split into tasks.
class Split {
 public:
  Split(const Sampler& sampler, const Image& result, const Footprint& footprint)
      : image_(result), span_(footprint.span), size_(size_of(sum_dtype(image_.dtype))) {
    const int64_t points = sampler.input.batch * sampler.points(), channels = image_.channels;
    team = team_size(image_.elements(), points * channels * footprint.taps + image_.elements() / 4);
    const int narrow = image_.channels_last() ? kQuad : 2 * kQuad;
    unit = pitch = channels == 1 ? 1 : channels <= narrow ? kQuad : kWideUnit;
    // Wider tasks locate less often, and move whole pixels of a channels-last image.
    while (unit == kWideUnit && pitch < std::min<int64_t>(channels, kMostChannels) &&
           (image_.channels_last() ||
            (bytes(pitch + kWideUnit) <= kBandBytes && image_.batch >= team))) {
      pitch += kWideUnit;
    }
    cut_bands(0);
  }

  // An average tile reaches `reach` pixels. Bands fit the cache, unless such a tile would then meet
  // more than two. There are a few more of them if that lets the team finish sooner.
  void cut_bands(double reach) {
    const int64_t pixels = image_.pixels();
    const double shortest = std::max<double>(reach, kFewestSpans * span_) + 1;
    const int64_t least = std::min({divide_up(bytes(pitch), kBandBytes), kMostBands,
                                    static_cast<int64_t>(std::ceil(pixels / shortest))});
    const auto time = [&](int64_t count) {
      const double share = 1.0 / count + double(span_) / pixels;
      return divide_up(parts() * count, team) *
             (std::min(share, 1.0) + kVisitCost * std::min(share + reach / pixels, 1.0));
    };
    bands = least;
    for (int64_t count = least + 1; count < least + team; ++count) {
      if (time(count) < kWorthwhile * time(bands)) bands = count;
    }
  }

  int64_t chunks() const { return divide_up(image_.channels, pitch); }
  int64_t parts() const { return image_.batch * chunks(); }
  int64_t band_pixels() const { return divide_up(image_.pixels(), bands); }
  // Blocks that reach into a band are added whole, so its buffer has a margin on either side.
  int64_t buffer_size() const {
    const int64_t pixels = std::min(band_pixels() + 2 * span_, image_.pixels());
    return round_up(pixels * pitch + kWideUnit, kWideUnit);
  }
  // The threads whose buffers together stay within the size of the image and its gradient.
  int affordable_team() const {
    const int64_t excess = buffer_size() - kFreeBytes / size_;
    return excess > 0 ? std::clamp<int64_t>(2 * image_.elements() / excess, 1, team) : team;
  }

  int unit, pitch;  // in channels; the pitch is a task's
  int64_t bands;
  int team;

 private:
  int64_t bytes(int channels) const { return image_.pixels() * channels * size_; }

  const Image& image_;
  int64_t span_, size_;
};

// The points of a group whose origins are in `range`, as bits.
template <class Real>
PYOPS_INLINE unsigned points_within(const Group<Real>& group, Range range) {
  using Offsets = Vec<int64_t>;
  unsigned points = 0;
  for (int p = 0; p < kLanes<Real>; p += Offsets::kSize) {
    const Offsets origin = Offsets::load(group.origin + p);
    points |= ((origin >= range.begin) & (origin < range.end)).bits() << p;
  }
  return points & ((1u << group.count) - 1);
}

// sums[0 .. kUnit) += weight * gradient[0 .. kUnit)
template <class Real, int kUnit>
class Unit {
  static constexpr int kWidth = std::min(kUnit, kLanes<Real>);
  using Raw = std::conditional_t<kUnit == 1, Real, isa::Raw<Real, kWidth>>;

 public:
  PYOPS_INLINE explicit Unit(const Real* gradient) {
    for (int i = 0; i < kUnit / kWidth; ++i) {
      gradient_[i] = reinterpret_cast<const Raw*>(gradient)[i];
    }
  }
  PYOPS_INLINE void add_to(Real* sums, Real weight) const {
    for (int i = 0; i < kUnit / kWidth; ++i) {
      Raw& sum = reinterpret_cast<Raw*>(sums)[i];
      sum = isa::multiply_add(gradient_[i], weight - Raw{}, sum);
    }
  }

 private:
  Raw gradient_[kUnit / kWidth];
};

// One task's sums.
template <class Real>
struct Band {
  Real* sums;
  int64_t first;  // the pixel at which `sums` starts
  int channels, pitch;
  Range origins;  // of the blocks that reach the band
  PixelCarries<Real> carries;
};

// Calls add(p) for each of a group's `points`, with no loop if they are all there and do little.
template <int kUnit, class Real, class Add>
PYOPS_INLINE void for_each_point(unsigned points, const Add& add) {
  if (kUnit < kWideUnit && points == (1u << kLanes<Real>)-1) return unroll<kLanes<Real>>(add);
  for (uint64_t left = points; left; left &= left - 1) add(std::countr_zero(left));
}

// Adds one tap of some `points`.
template <int kUnit, class Real>
PYOPS_INLINE void scatter_tap(const Group<Real>& group, unsigned points, const Footprint& footprint,
                              int t, const Real* gradients, const Band<Real>& band) {
  const int64_t pitch = kUnit == kWideUnit ? band.pitch : kUnit;
  const int64_t first = band.first - footprint.tap[t].offset;
  const Vec<Real> weight = group.tap_weight(footprint, t);
  for (unsigned left = points & (weight != 0).bits(); left; left &= left - 1) {
    const int p = std::countr_zero(left);
    Real* pixel = band.sums + (group.origin[p] - first) * pitch;
    for (int64_t c = 0; c < pitch; c += kUnit) {
      Unit<Real, kUnit>(gradients + p * pitch + c).add_to(pixel + c, weight[p]);
    }
  }
}

// The points of a group that have a weight of 0, as bits.
template <class Real>
PYOPS_INLINE unsigned points_with_zeros(const Group<Real>& group, const Footprint& footprint) {
  auto zeros = Vec<Real>::first(0);
  for (int a = 0; a < footprint.dims; ++a) {
    for (int k = 0; k < footprint.side; ++k) zeros = zeros | (group.weight[a][k] == 0);
  }
  return zeros.bits();
}

// The points of a group that have a tap whose weight is not 0, as bits.
template <class Real>
PYOPS_INLINE unsigned points_with_weight(const Group<Real>& group, const Footprint& footprint) {
  unsigned points = ~0u;
  for (int a = 0; a < footprint.dims && !group.whole; ++a) {
    auto some = Vec<Real>::first(0);
    for (int k = 0; k < footprint.side; ++k) some = some | (group.weight[a][k] != 0);
    points &= some.bits();
  }
  return points;
}

// Adds some `points` of a group, a batch of taps at a time. The upstream gradient must not meet a
// weight of 0 if it is not finite. With one channel, each product is masked for free. With more,
// the points that have such a weight go tap by tap.
template <int kUnit, class Real>
PYOPS_INLINE void scatter_group(const Group<Real>& group, unsigned points,
                                const Footprint& footprint, const Real* gradients,
                                const Band<Real>& band) {
  const int64_t pitch = kUnit == kWideUnit ? band.pitch : kUnit;
  if (kUnit == 1) points &= points_with_weight(group, footprint);
  const unsigned plain = kUnit == 1 ? points : points & ~points_with_zeros(group, footprint);
  for (int t = 0; plain && t < footprint.taps; t += kTapBatch) {
    alignas(kVectorBytes) Real weights[kTapBatch][kLanes<Real>];
    int64_t taps[kTapBatch];  // from the first one
    unroll<kTapBatch>([&](int k) {
      const Vec<Real> weight = group.tap_weight(footprint, t + k);
      (kUnit == 1 ? weighted(weight, Vec<Real>::load(gradients)) : weight).store(weights[k]);
      taps[k] = k ? (footprint.tap[t + k].offset - footprint.tap[t].offset) * pitch : 0;
    });
    const int64_t first = band.first - footprint.tap[t].offset;
    const auto add = [&](int64_t p) __attribute__((always_inline)) {
      Real* block = band.sums + (group.origin[p] - first) * pitch;
      asm("" : "+r"(block));  // Or the compiler works out each tap's address from the start.
      if constexpr (kUnit == 1) {
        unroll<kTapBatch>([&](int k) { block[taps[k]] += weights[k][p]; });
      } else {
        for (int64_t c = 0; c < pitch; c += kUnit) {
          const Unit<Real, kUnit> gradient(gradients + p * pitch + c);
          unroll<kTapBatch>([&](int k) { gradient.add_to(block + c + taps[k], weights[k][p]); });
        }
      }
    };
    for_each_point<kUnit, Real>(plain, add);
  }
  for (int t = 0; points != plain && t < footprint.taps; ++t) {
    scatter_tap<kUnit>(group, points & ~plain, footprint, t, gradients, band);
  }
}

// The same under `nearest`, where a point has one tap, of weight 1, unless it has a flag.
template <int kUnit, class Real>
PYOPS_INLINE void scatter_one_tap(const Group<Real>& group, unsigned points, const Real* gradients,
                                  const Band<Real>& band) {
  const int64_t pitch = kUnit == kWideUnit ? band.pitch : kUnit;
  const auto add = [&](int64_t p) __attribute__((always_inline)) {
    Real* pixel = band.sums + (group.origin[p] - band.first) * pitch;
    for (int64_t c = 0; c < pitch; c += kUnit) {
      Unit<Real, kUnit>(gradients + p * pitch + c).add_to(pixel + c, 1);
    }
  };
  for_each_point<kUnit, Real>(points & (group.flags == 0).bits(), add);
}

// Tallies a sample of some groups' points at their origins. Every band that a block reaches sees
// all the points with that origin, so a pixel carries at the same points however the image is cut.
template <class Real>
[[gnu::noinline]] void tally(const Tile& tile, std::span<const Group<Real>> groups,
                             const Footprint& footprint, const Band<Real>& band) {
  constexpr unsigned kPoints = kLanes<Real>;
  const PixelCarries<Real> carries = band.carries;
  const Range origins = band.origins;
  uint64_t choices = hash_of((uint64_t(tile.batch) << 32) + tile.first + groups[0].first);
  for (std::size_t first = 0; first < groups.size(); first += kPointsPerTally / kPoints) {
    choices = std::rotr(choices, std::countr_zero(kPointsPerTally));
    const std::size_t number = first + choices % kPointsPerTally / kPoints;
    if (number >= groups.size()) break;
    const Group<Real>& group = groups[number];
    const int p = choices % kPoints;
    // No branch: for scattered points it is a toss-up.
    const int in_band = origins.contains(group.origin[p]) & (p < group.count);
    const int64_t origin = in_band * (group.origin[p] - band.first);
    if (!carries.tally(origin, in_band, kPointsPerCarry / kPointsPerTally)) continue;
    for (int t = 0; t < footprint.taps; ++t) carries.carry_at(origin + footprint.tap[t].offset);
  }
}

template <int kUnit, class Real>
void scatter_tile(const Located<Real>& tile, const Footprint& footprint, const Strip& upstream,
                  const Band<Real> band) {
  constexpr int kRun = std::max(kRunValues / kUnit, kLanes<float>);
  alignas(kCacheLine) Real buffer[kRun * (kUnit == kWideUnit ? kMostChannels : kUnit) + kWideUnit];
  auto untallied = tile.groups.begin();
  tile.for_each_run(kRun, [&](auto groups, Range run) {
    bool read = false;
    for (const Group<Real>& group : groups) {
      const unsigned points = points_within(group, band.origins);
      if (!points) continue;
      if (!std::exchange(read, true)) {
        read_pixels(upstream.from(0, run.begin),
                    Pixels<Real>{buffer, band.channels, band.pitch, run.size()});
      }
      const Real* gradients = buffer + (group.first - run.begin) * band.pitch;
      footprint.taps == 1 ? scatter_one_tap<kUnit>(group, points, gradients, band)
                          : scatter_group<kUnit>(group, points, footprint, gradients, band);
    }
    if (band.carries && (run.end % kShortSum == 0 || run.end == tile.count)) {
      tally(tile, std::span(std::exchange(untallied, groups.end()), groups.end()), footprint, band);
    }
  });
}

// Fills in the reaches unless they are known, and returns their average length.
template <class Real>
double measure_reaches(const Context& context, const Locator& locator, int team,
                       const Reaches& reaches) {
  const Tiling tiling(locator.sampler);
  const int64_t tiles = locator.sampler.input.batch * tiling.per_image;
  if (!reaches.found) {
    const int64_t capacity = locator.capacity<Real>(tiling.tile_points);
    const Workspace<Group<Real>> groups(context, team * capacity);
    parallel_for(team, tiles, [&](int64_t task, int thread) {
      const Tile tile = tiling(task / tiling.per_image, task % tiling.per_image);
      reaches.tiles.get()[task] = locator.locate(tile, groups.get() + thread * capacity).origins;
    });
  }
  double total = 0;
  for (const Range& reach : std::span(reaches.tiles.get(), tiles)) total += reach.size();
  return total / tiles;
}

// One thread's memory.
template <class Real>
struct Scratch {
  Group<Real>* groups;
  Real *sums, *carried;
  std::uint8_t* marks;  // null without carries

  Scratch(Carver& carver, const Split& split, int64_t capacity, bool carries)
      : groups(carver.take<Group<Real>>(capacity)),
        sums(carver.take<Real>(split.buffer_size())),
        carried(carries ? carver.take<Real>(split.buffer_size()) : nullptr),
        marks(carries ? carver.take<std::uint8_t>(split.buffer_size() / split.pitch) : nullptr) {}
};

template <class Real>
void sum_bands(const Context& context, const Sampler& sampler, const Image& upstream,
               const Image& result, Reaches& reaches) {
  const Locator locator(sampler, counting_pixels(result), false);
  const Tiling tiling(sampler);
  const int64_t span = locator.footprint.span, pixels = result.pixels();
  Split split(sampler, result, locator.footprint);
  const bool banded = split.bands > 1;
  if (banded) split.cut_bands(measure_reaches<Real>(context, locator, split.team, reaches));

  const int pitch = split.pitch;
  const int64_t band_pixels = split.band_pixels(), bands = divide_up(pixels, band_pixels);
  const int64_t chunks = split.chunks(), tasks = split.parts() * bands;
  const int team = static_cast<int>(std::min<int64_t>(split.affordable_team(), tasks));
  const int64_t capacity = locator.capacity<Real>(tiling.tile_points);
  const int64_t sharers = sampler.input.batch / result.batch;
  const bool carries = std::is_same_v<Real, float> && sharers * sampler.points() > kShortSum;
  Carver sizer(kCacheLine);
  Scratch<Real>(sizer, split, capacity, carries);
  const Workspace<char> memory(context, team * sizer.bytes());
  const auto kernel = split.unit == 1       ? scatter_tile<1, Real>
                      : split.unit == kQuad ? scatter_tile<kQuad, Real>
                                            : scatter_tile<kWideUnit, Real>;

  parallel_for(team, tasks, [&](int64_t task, int thread) {
    const Range own = piece(task % bands, band_pixels, pixels);
    const Range channels = piece(task / bands % chunks, pitch, result.channels);
    const int64_t image = task / bands / chunks;
    const Range held{std::max<int64_t>(own.begin - span, 0), std::min(own.end + span, pixels)};
    Carver carver(kCacheLine, memory.get() + thread * sizer.bytes());
    const Scratch<Real> scratch(carver, split, capacity, carries);
    const Band<Real> band{scratch.sums,
                          held.begin,
                          static_cast<int>(channels.size()),
                          pitch,
                          {own.begin - span, own.end},
                          {scratch.marks, scratch.sums, scratch.carried, held.size(), pitch}};
    std::fill_n(band.sums, held.size() * pitch, Real(0));
    if (carries) band.carries.start();

    for (int64_t n = image * sharers; n < (image + 1) * sharers; ++n) {
      const Range* reach = reaches.tiles.get() + n * tiling.per_image;
      for (int64_t t = 0; t < tiling.per_image; ++t) {
        if (banded && (reach[t].end <= band.origins.begin || reach[t].begin >= own.end)) continue;
        const Tile tile = tiling(n, t);
        kernel(locator.locate(tile, scratch.groups), locator.footprint,
               strip_of(upstream, n, tile.first).from(channels.begin, 0), band);
      }
    }
    if (carries) band.carries.finish();
    write_pixels(Pixels<Real>{band.sums + (own.begin - band.first) * pitch, band.channels, pitch,
                              own.size()},
                 strip_of(result, image, own.begin).from(channels.begin, 0));
  });
}

}  // namespace

void scatter(const Context& context, const Sampler& sampler, const Image& upstream,
             const Image& result, Reaches& reaches) {
  if (suits_scatter_nearest(sampler)) {
    return scatter_nearest(context, sampler, upstream, result, reaches);
  }
  with_type<float, double>(sum_dtype(sampler.input.dtype), [&]<class Real>(Real) {
    sum_bands<Real>(context, sampler, upstream, result, reaches);
  });
}

}  // namespace pyops::cpu::sampling
