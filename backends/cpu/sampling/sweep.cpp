#include "cpu/sampling/sweep.hpp"

#include "cpu/primitives/prefetch.hpp"
#include "runtime/threads.hpp"

namespace pyops::cpu::sampling {
namespace {

// Images with few points are located this many at a time, so that their cache misses overlap.
constexpr int64_t kMostBundled = 8;
// Neighbouring points mostly share their cache lines, so one in this many stands for all.
constexpr int kPointsPerPrefetch = 4;

template <class Real>
void prefetch_tile(const SampledImage& sampled, const Footprint& footprint,
                   const Located<Real>& tile) {
  const int64_t bytes = size_of(sampled.image().dtype);
  const char* image = sampled.bytes(tile.batch);
  for (int t = 0; t < footprint.taps; t += footprint.side) {
    for (const Group<Real>& group : tile.groups) {
      for (int p = 0; p < group.count; p += kPointsPerPrefetch) {
        prefetch(image, (group.origin[p] + footprint.tap[t].offset) * bytes);
      }
    }
  }
}

// A long row of slanted points crosses more of the image's pages than the TLB holds. Tiles then go
// down a band of rows before they go along it, each in the column where it starts.
class Bands {
  static constexpr int64_t kRows = 64;
  // What makes a row long, and a tile slanted.
  static constexpr int64_t kFewestColumns = 5, kFewestCrossedRows = 32;

 public:
  Bands(const Sampler& sampler, const Tiling& tiling)
      : tiling_(tiling),
        width_(sampler.size[0]),
        rows_(tiling.points / width_),
        columns_(divide_up(width_, tiling.tile_points)) {}

  // `groups` has room for a tile.
  template <class Real>
  bool pay(const Locator& locator, Group<Real>* groups) const {
    if (tiling_.tile_points < kLargestTile || columns_ < kFewestColumns || rows_ < kRows) {
      return false;
    }
    const Tile middle = tiling_(0, (rows_ / 2 * width_ + width_ / 2) / tiling_.tile_points);
    const int64_t row = std::abs(locator.footprint.stride[1]);
    return locator.locate(middle, groups).origins.size() > kFewestCrossedRows * row;
  }

  // The columns of all of an image's bands.
  int64_t count() const { return divide_up(rows_, kRows) * columns_; }

  // Calls visit(number) for each tile in one of them.
  template <class Visit>
  void for_each_tile(int64_t column, const Visit& visit) const {
    const int64_t length = tiling_.tile_points;
    const Range rows = piece(column / columns_, kRows, rows_);
    const Range starts = piece(column % columns_, length, width_);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t number = divide_up(row * width_ + starts.begin, length);
      if (number * length < row * width_ + starts.end) visit(number);
    }
  }

 private:
  const Tiling& tiling_;
  int64_t width_, rows_, columns_;
};

}  // namespace

template <class Real>
void sweep(const Context& context, const Locator& locator, SampledImage& sampled, int vectors,
           const std::function<void(const Located<Real>&, Vec<Real>*)>& kernel) {
  const Image& input = locator.sampler.input;
  const Tiling tiling(locator.sampler);
  const int64_t tiles = input.batch * tiling.per_image, taps = locator.footprint.taps;
  const int team = team_size(tiles, input.batch * tiling.points * (input.channels + 1) * taps);
  const bool sparse = tiling.per_image == 1 && tiling.points * taps < input.pixels();
  const int64_t bundle =
      sparse ? std::min({kMostBundled, kLargestTile / tiling.points, divide_up(tiles, team)}) : 1;
  const int64_t capacity = locator.capacity<Real>(tiling.tile_points);
  const Workspace<Group<Real>> groups(context, team * bundle * capacity);
  const Workspace<Vec<Real>> scratch(context, team * capacity * vectors);
  const Bands bands(locator.sampler, tiling);
  const bool banded = bands.pay(locator, groups.get());

  for (int64_t first = 0, images; first < input.batch; first += images) {
    images = sampled.load(first);
    if (banded) {
      parallel_for(team, images * bands.count(), [&](int64_t task, int thread) {
        bands.for_each_tile(task % bands.count(), [&](int64_t number) {
          const Tile tile = tiling(first + task / bands.count(), number);
          kernel(locator.locate(tile, groups.get() + thread * capacity),
                 scratch.get() + thread * capacity * vectors);
        });
      });
      continue;
    }
    const int64_t total = images * tiling.per_image;
    parallel_for(team, divide_up(total, bundle), [&](int64_t task, int thread) {
      const Range some = piece(task, bundle, total);
      Located<Real> located[kMostBundled];
      for (int64_t i = 0, n = some.begin; n < some.end; ++i, ++n) {
        located[i] = locator.locate(tiling(first + n / tiling.per_image, n % tiling.per_image),
                                    groups.get() + (thread * bundle + i) * capacity);
        if (bundle > 1) prefetch_tile(sampled, locator.footprint, located[i]);
      }
      for (int64_t i = 0; i < some.size(); ++i) {
        kernel(located[i], scratch.get() + thread * capacity * vectors);
      }
    });
  }
}

template void sweep(const Context&, const Locator&, SampledImage&, int,
                    const std::function<void(const Located<float>&, Vec<float>*)>&);
template void sweep(const Context&, const Locator&, SampledImage&, int,
                    const std::function<void(const Located<double>&, Vec<double>*)>&);

}  // namespace pyops::cpu::sampling
