#include "cpu/sampling/grid_source.hpp"

#include "cpu/primitives/prefetch.hpp"
#include "cpu/sampling/pixels.hpp"
#include "cpu/sampling/walk.hpp"

namespace pyops::cpu::sampling {
namespace {

// About what the memory system delivers to a core in the time of one miss.
constexpr int64_t kPrefetchBytes = 2048;

template <int kDims, class Coord>
PYOPS_INLINE void load_points(const Coord* grid, Vec<Coord> (&coordinates)[3]) {
  Vec<Coord> values[kDims];
  unroll<kDims>([&](int a) {
    if (a * kVectorBytes % kCacheLine == 0) {
      prefetch(grid + a * kLanes<Coord>, kPrefetchBytes / sizeof(Coord));
    }
    values[a] = Vec<Coord>::load(grid + a * kLanes<Coord>);
  });
  deinterleave(values);
  unroll<kDims>([&](int a) { coordinates[a] = values[a]; });
}

// Writes whole vectors.
template <int kDims, class Coord>
void join_planes(const Coord* planes, int64_t stride, int count, Coord* points) {
  using V = Vec<Coord>;
  for_each_vector<V::kSize>(count, [&](int64_t point, auto... tail) {
    V values[kDims];
    unroll<kDims>([&](int a) {
      prefetch<2>(planes + a * stride + point, count);
      values[a] = V::load(planes + a * stride + point, tail...);
    });
    interleave(values);
    unroll<kDims>([&](int a) { values[a].store(points + point * kDims + a * V::kSize); });
  });
}

// Reads the grid in place, unless it has to be widened or interleaved.
template <class Real, class Coord>
class GridReader {
  static constexpr int kPoints = kLanes<Real>;

 public:
  static constexpr bool kOnlyDisplacements = false;

  struct Cursor {
    const Coord *grid, *last;
    int count, dims;
    bool displaced;
    PixelCounter<Coord> origins;

    PYOPS_INLINE void read(int point, int lane, Coordinates<Coord>& input) {
      const Coord* points = point + kPoints <= count ? grid + point * dims : last;
      dims == 2 ? load_points<2>(points + 2 * lane, input.coordinate)
                : load_points<3>(points + 3 * lane, input.coordinate);
      if (displaced) origins.next(input.origin);
    }
  };

  PYOPS_INLINE GridReader(const GridSource& source, const Sampler& sampler, const Tile& tile)
      : sampler_(sampler), tile_(tile), grid_(widened_) {
    const int dims = sampler.dims, count = tile.count;
    const int64_t offset = tile.batch * source.batch_stride + tile.first * dims;
    if (source.plane_stride) {
      const Coord* planes = source.grid.as<Coord>() + tile.batch * source.batch_stride + tile.first;
      const auto join = dims == 2 ? join_planes<2, Coord> : join_planes<3, Coord>;
      join(planes, source.plane_stride, count, widened_);
    } else if (source.grid.dtype == dtype_of<Coord>()) {
      grid_ = source.grid.as<Coord>() + offset;
    } else {
      read_pixels(Strip{source.grid, 1, 1}.from(offset),
                  Pixels<Coord>{widened_, 1, 1, count * dims});
    }
    if (const int rest = count % kPoints) {
      std::copy_n(grid_ + (count - rest) * dims, rest * dims, last_);
      for (int a = 0; a < dims; ++a) {
        for (int p = rest; p < kPoints; ++p) last_[p * dims + a] = grid_[(count - 1) * dims + a];
      }
    }
  }

  PYOPS_INLINE Cursor from(int point, int dims, bool displaced) const {
    const PixelCounter<Coord> origins(sampler_.size, displaced ? tile_.first + point : 0);
    return {grid_, last_, tile_.count, dims, displaced, origins};
  }

 private:
  const Sampler& sampler_;
  const Tile& tile_;
  const Coord* grid_;
  alignas(kVectorBytes) Coord widened_[kLargestTile * 3];
  alignas(
      kVectorBytes) Coord last_[kPoints * 3];  // a group that is not full repeats its last point
};

}  // namespace

Located<float> GridSource::locate(const Locator& locator, const Tile& tile,
                                  Group<float>* groups) const {
  return locate_from<GridReader>(*this, locator, tile, groups);
}

Located<double> GridSource::locate(const Locator& locator, const Tile& tile,
                                   Group<double>* groups) const {
  return locate_from<GridReader>(*this, locator, tile, groups);
}

}  // namespace pyops::cpu::sampling
