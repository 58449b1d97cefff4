// The gradient of the image: a scatter, in which each task owns its destination.
//
// A task takes some channels of a band of consecutive pixels of one image. It sums them
// channels-last in a buffer that stays in the cache, so that a tap is one vector operation, and
// then writes its part of the result once. It visits only the tiles of points that reach its band,
// which a first pass over the grid finds. Every pixel gets its terms in the order of the points, so
// the bits do not depend on how the work is split, and the split is free to suit the team.
#include <cstdlib>
#include <numeric>
#include <span>
#include "cpu/grid_sample/gradients.hpp"
#include "cpu/grid_sample/locate.hpp"
#include "cpu/grid_sample/pixels.hpp"
#include "runtime/threads.hpp"
#include "runtime/workspace.hpp"

namespace pyops::cpu::grid {
namespace {
int knob(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}

// Points of a tile. Their upstream gradient stays in L1, and on a smooth field they span few rows.
constexpr int kTile = 256;
// Channels are added in units of 1, 4 or this many, and a task has at most kMostChannels.
constexpr int kWideUnit = 16, kMostChannels = 64;
// A band's share of the L3 cache.
constexpr int64_t kBandBytes = 4 << 20;
// Scratch that a thread may have whatever the size of the call.
constexpr int64_t kFreeBytes = 6 << 20;
// Bands grow beyond the cache when a tile would otherwise reach more than this many on average.
constexpr int64_t kMostVisits = 4;

// Pixels of an image, both ends included.
struct Range {
  int64_t low, high;
};

// How the result is split into tasks.
struct Split {
  int unit, pitch;  // in channels; the pitch is a task's
  int64_t parts;    // tasks in one band of every image
  int64_t bands;
  int team;

  int64_t band_pixels(const Image& image) const { return divide_up(image.pixels(), bands); }
  // Blocks that reach into a band are added whole, so its buffer has a margin on either side.
  int64_t buffer_pixels(const Image& image, int64_t span) const {
    return std::min(band_pixels(image) + 2 * span, image.pixels());
  }
  // The fewest bands, from `least` on, that give every thread as much work.
  int64_t even_bands(int64_t least) const {
    return parts * least >= 8 * team ? least
                                     : round_up(least, team / std::gcd<int64_t>(team, parts));
  }
};

Split choose_split(const GridSampleBackward& request, int64_t span, int taps) {
  const Image& image = request.grad_input;
  const int64_t size = size_of(sum_dtype(image.dtype));
  const int64_t points = request.input.batch * request.points();
  Split split{.unit = image.channels == 1 ? 1 : image.channels <= 8 ? 4 : kWideUnit};
  split.pitch = split.unit;
  split.team = team_size(image.elements(), points * image.channels * taps + image.elements() / 4);
  // Wider tasks locate less often, and move whole pixels of a channels-last image.
  while (split.unit == kWideUnit &&
         split.pitch < std::min<int64_t>(image.channels, kMostChannels) &&
         (image.channels_last() ||
          (image.pixels() * (split.pitch + kWideUnit) * size <= knob("K_BAND", kBandBytes) &&
           image.batch >= split.team))) {
    split.pitch += kWideUnit;
  }
  split.parts = image.batch * divide_up(image.channels, split.pitch);
  // Shorter bands would be mostly margin.
  const int64_t most = divide_up(image.pixels(), 2 * span + 1);
  const int64_t cached = divide_up(image.pixels() * split.pitch * size, knob("K_BAND", kBandBytes));
  split.bands = std::min(split.even_bands(std::min(cached, most)), most);
  return split;
}

// The origins of each tile of each grid.
template <class G>
void find_ranges(const Locator& locator, int team, G* groups, std::span<Range> ranges) {
  using Offsets = Vec<int64_t>;
  const int64_t points = locator.sampler.points(), tiles = divide_up(points, kTile);
  const int64_t capacity = locator.capacity<G>(std::min<int64_t>(points, kTile));
  parallel_for(team, ranges.size(), [&](int64_t task, int thread) {
    const int64_t first = task % tiles * kTile;
    const Tile tile{task / tiles, first,
                    static_cast<int>(std::min<int64_t>(kTile, points - first))};
    G* own = groups + thread * capacity;
    Offsets low = INT64_MAX, high = 0;
    for (const G& group : std::span(own, locator.locate(tile, own))) {
      for (int p = 0; p < G::kPoints; p += Offsets::kSize) {
        const Offsets origin = Offsets::load(group.origin + p);
        low = min(low, origin), high = max(high, origin);
      }
    }
    ranges[task] = {reduce_min(low), reduce_max(high)};
  });
}

// Whether tiles are so scattered that `band_pixels` makes each of them be visited too often.
bool too_many_visits(std::span<const Range> ranges, int64_t band_pixels) {
  double reach = 0;
  for (const Range& range : ranges) reach += range.high - range.low;
  return reach > double(kMostVisits) * band_pixels * ranges.size();
}

// The points of a group whose origins are in `range`, as bits.
template <class G>
PYOPS_INLINE unsigned points_within(const G& group, Range range) {
  using Offsets = Vec<int64_t>;
  unsigned points = 0;
  for (int p = 0; p < G::kPoints; p += Offsets::kSize) {
    const Offsets origin = Offsets::load(group.origin + p);
    points |= ((origin >= range.low) & (origin <= range.high)).bits() << p;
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
    for (int i = 0; i < kUnit / kWidth; ++i)
      gradient_[i] = reinterpret_cast<const Raw*>(gradient)[i];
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
  int pitch;
  Range origins;  // of the blocks that reach the band
};

template <class G, int kUnit>
void scatter(std::span<const G> groups, const Footprint& footprint,
             const typename G::Real* upstream, const Band<typename G::Real> band) {
  using Real = typename G::Real;
  const int64_t pitch = kUnit == kWideUnit ? band.pitch : kUnit;
  int64_t taps[G::kTaps];
  for (int t = 0; t < G::kTaps; ++t) taps[t] = footprint.tap[t] * pitch;
  alignas(kVectorBytes) Real weights[G::kTaps][G::kPoints];

  for (const G& group : groups) {
    unsigned points = points_within(group, band.origins);
    if (!points) continue;
    group.multiply_weights(weights);
    const Real* gradients = upstream + group.first * pitch;
    const auto add = [&](int p, const auto& touched) __attribute__((always_inline)) {
      Real* block = band.sums + (group.origin[p] - band.first) * pitch;
      for (int c = 0; c < pitch; c += kUnit) {
        const Unit<Real, kUnit> gradient(gradients + p * pitch + c);
#pragma GCC unroll 16
        for (int t = 0; t < G::kTaps; ++t) {
          if (touched(t)) gradient.add_to(block + taps[t] + c, weights[t][p]);
        }
      }
    };
    for (; points; points &= points - 1) {
      const int p = std::countr_zero(points);
      const auto flags = group.flags[p];
      if (flags == G::kAllTouched) [[likely]]
        add(p, [](int) { return true; });
      else
        add(p, [&](int t) { return !(~flags & G::tap_flags(t)); });
    }
  }
}

template <class G>
void sum_bands(const Context& context, const GridSampleBackward& request) {
  using Real = typename G::Real;
  const Image& result = request.grad_input;
  Image flat = result;  // Offsets count pixels.
  flat.stride[0] = 1, flat.stride[1] = flat.size[0], flat.stride[2] = flat.size[0] * flat.size[1];
  const Locator locator(request, flat, false);
  const int64_t span = locator.footprint.span, pixels = result.pixels();
  const int64_t points = request.points(), tiles = divide_up(points, kTile);

  Split split = choose_split(request, span, G::kTaps);
  const int64_t capacity = locator.capacity<G>(std::min<int64_t>(points, kTile));
  const Workspace<G> groups(context, split.team * capacity);
  const int64_t grids = request.grid_batch_stride ? request.input.batch : 1;
  const int64_t range_count = split.bands > 1 ? grids * tiles : 0;
  const Workspace<Range> range_table(context, range_count);
  const std::span<Range> ranges(range_table.get(), range_count);
  if (split.bands > 1) {
    find_ranges(locator, split.team, groups.get(), ranges);
    while (split.even_bands(divide_up(split.bands, 2)) < split.bands &&
           too_many_visits(ranges, split.band_pixels(result))) {
      split.bands = split.even_bands(divide_up(split.bands, 2));
    }
  }

  const int pitch = split.pitch;
  const int64_t band_pixels = split.band_pixels(result), bands = divide_up(pixels, band_pixels);
  const int64_t staged =
      round_up((std::min<int64_t>(points, kTile) + kWideUnit) * pitch, kWideUnit);
  const int64_t scratch =
      staged + round_up(split.buffer_pixels(result, span) * pitch + kWideUnit, kWideUnit);
  // Together the buffers stay within the size of the image and its gradient.
  const int64_t excess = scratch - kFreeBytes / int64_t{sizeof(Real)};
  const int64_t affordable =
      excess > 0 ? std::max<int64_t>(2 * result.elements() / excess, 1) : split.team;
  const int team =
      static_cast<int>(std::min({int64_t{split.team}, affordable, split.parts * bands}));
  const Workspace<Real> buffers(context, team * scratch);
  const auto kernel = split.unit == 1   ? scatter<G, 1>
                      : split.unit == 4 ? scatter<G, 4>
                                        : scatter<G, kWideUnit>;
  const int64_t chunks = split.parts / result.batch, sharers = request.input.batch / result.batch;

  parallel_for(team, split.parts * bands, [&](int64_t task, int thread) {
    const int64_t first = task % bands * band_pixels, end = std::min(first + band_pixels, pixels);
    const int64_t channel = task / bands % chunks * pitch, image = task / bands / chunks;
    const int channels = static_cast<int>(std::min<int64_t>(pitch, result.channels - channel));
    Real* upstream = buffers.get() + thread * scratch;
    const Band<Real> band{
        upstream + staged, std::max<int64_t>(first - span, 0), pitch, {first - span, end - 1}};
    std::fill_n(band.sums, (std::min(end + span, pixels) - band.first) * pitch, Real(0));

    G* own = groups.get() + thread * capacity;
    for (int64_t n = image * sharers; n < (image + 1) * sharers; ++n) {
      for (int64_t t = 0; t < tiles; ++t) {
        if (bands > 1) {
          const Range& range = ranges[(grids > 1 ? n : 0) * tiles + t];
          if (range.high < band.origins.low || range.low > band.origins.high) continue;
        }
        const Tile tile{n, t * kTile,
                        static_cast<int>(std::min<int64_t>(kTile, points - t * kTile))};
        const int count = locator.locate(tile, own);
        read_pixels(strip_of(request.grad_output, n, channel, tile.first),
                    Pixels<Real>{upstream, channels, pitch, tile.count});
        kernel(std::span<const G>(own, count), locator.footprint, upstream, band);
      }
    }
    write_pixels(
        Pixels<Real>{band.sums + (first - band.first) * pitch, channels, pitch, end - first},
        strip_of(result, image, channel, first));
  });
}

}  // namespace

void input_gradient(const Context& context, const GridSampleBackward& request) {
  const auto sum = [&]<class G>(std::type_identity<G>) { sum_bands<G>(context, request); };
  if (request.input.dtype == DType::f64) {
    with_group<double, Mode::nearest, Mode::linear, Mode::cubic>(request, sum);
  } else {
    with_group<float, Mode::nearest, Mode::linear, Mode::cubic>(request, sum);
  }
}

}  // namespace pyops::cpu::grid
