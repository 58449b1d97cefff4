// Locates a tile: loads its coordinates, and chooses a way of vector_locator.hpp for each vector.
#include "cpu/ops/grid_sample/locate.hpp"

#include <algorithm>

#include "cpu/ops/grid_sample/pixels.hpp"
#include "cpu/ops/grid_sample/vector_locator.hpp"
#include "cpu/primitives/prefetch.hpp"

namespace pyops::cpu::grid {
namespace {

// A call with much work in few points has smaller tiles, down to a cache line of each plane, until
// there are enough for a large team.
constexpr int64_t kWantedTiles = 64, kSmallestTile = 16, kLeastTileValues = 8192;
// About what the memory system delivers to a core in the time of one miss.
constexpr int64_t kPrefetchBytes = 2048;

// Counts through the pixels of the output, which are the origins of displacements.
template <class Coord>
class Cursor {
  using V = Vec<Coord>;

 public:
  Cursor(const int64_t* size, int64_t point) : size_(size) {
    for (int a = 0; a < 3 && point; point /= size[a++]) at_[a] = point % size[a];
  }

  PYOPS_INLINE void next(V (&position)[3]) {
    if (at_[0] + V::kSize < size_[0]) {
      for (int a = 0; a < 3; ++a) position[a] = V(Coord(at_[a]));
      position[0] += V::iota();
      at_[0] += V::kSize;
      return;
    }
    for (int lane = 0; lane < V::kSize;) {
      const int run = static_cast<int>(std::min<int64_t>(V::kSize - lane, size_[0] - at_[0]));
      for (int a = 0; a < 3; ++a) {
        const V value = a ? V(Coord(at_[a])) : V(Coord(at_[0] - lane)) + V::iota();
        position[a] = select(V::first(lane), position[a], value);
      }
      lane += run, at_[0] += run;
      for (int a = 0; a < 2 && at_[a] == size_[a]; ++a) at_[a] = 0, ++at_[a + 1];
    }
  }

 private:
  const int64_t* size_;
  int64_t at_[3] = {};
};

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

// Goes through a tile's coordinates. Each way to place them has its own loop, as one loop for all
// would have too few registers.
template <class Real, class Coord, Mode kMode>
struct Walk {
  using Vector = VectorLocator<Real, Coord, kMode>;
  enum class Place { interior, edge, anywhere };
  static constexpr int kPoints = kLanes<Real>;
  // A shorter run of interior points does not pay for the change of loops. After each such run, the
  // next try is kBackoff times as far away.
  static constexpr int kShortRun = 4 * kPoints, kBackoff = 4;

  const Vector vector;
  const GridSampler& sampler;
  const Tile& tile;
  const Coord *grid, *last;  // the latter for a group that is not full
  Group<Real>* end;
  typename Vector::Extent extent{};

  PYOPS_INLINE void run() {
    const int stop = round_up(tile.count, kPoints);
    for (int point = 0, length = kPoints; point < stop;) {
      const int edge = vector.is_usual() ? take<Place::interior, true>(point, stop)
                                         : take<Place::interior>(point, stop);
      if (edge == stop) break;
      length = edge - point < kShortRun ? kBackoff * length : kPoints;
      point = std::min(edge + length, stop);
      vector.has_plain_edges() ? take<Place::edge>(edge, point)
                               : take<Place::anywhere>(edge, point);
    }
  }

  // Returns the first point that is left: `stop`, or that of a group which `kPlace` cannot serve.
  template <Place kPlace, bool kUsual = false>
  [[gnu::noinline]] int take(int point, int stop) {
    // Copies, which the stores to groups cannot alias. Only the interior has the registers for all.
    const std::conditional_t<kPlace == Place::interior, Vector, const Vector&> vector =
        this->vector;
    auto extent = this->extent;
    Group<Real>* end = this->end;

    const int dims = kUsual ? 2 : sampler.dims, count = tile.count;
    const bool displacement = !kUsual && sampler.displacement;
    Cursor<Coord> cursor(sampler.size, displacement ? tile.first + point : 0);
    typename Vector::Input input{};
    const auto place_group = [&](Group<Real>& group) __attribute__((always_inline)) {
      group.first = point, group.count = std::min(kPoints, count - point);
      group.whole = true, group.adds = false;
      const Coord* points = point + kPoints <= count ? grid + point * dims : last;
#pragma GCC unroll 1
      for (int lane = 0; lane < kPoints; lane += kLanes<Coord>) {
        dims == 2 ? load_points<2>(points + 2 * lane, input.coordinate)
                  : load_points<3>(points + 3 * lane, input.coordinate);
        if (displacement) cursor.next(input.origin);
        if constexpr (kPlace == Place::interior) {
          if (!vector.template place_interior<kUsual>(input, group, lane, extent)) return false;
        } else if constexpr (kPlace == Place::edge) {
          vector.place_at_edge(input, group, lane, extent);
        } else {
          end = vector.place_anywhere(input, group, lane, end, extent);
        }
      }
      return true;
    };
    for (; point < stop; point += kPoints) {
      if (!place_group(*end++)) [[unlikely]] {
        --end;
        break;
      }
    }
    this->extent = extent, this->end = end;
    return point;
  }
};

template <class Real, class Coord, Mode kMode>
Located<Real> locate_in(const Locator& locator, const Tile& tile, Group<Real>* const groups) {
  constexpr int kPoints = kLanes<Real>;
  const GridSampler& sampler = locator.sampler;
  const int dims = sampler.dims, count = tile.count;
  const int64_t offset = tile.batch * sampler.grid_batch_stride + tile.first * dims;

  alignas(kVectorBytes) Coord widened[kLargestTile * 3], last[kPoints * 3];
  const Coord* grid = widened;
  if (sampler.grid.dtype == dtype_of<Coord>()) {
    grid = sampler.grid.as<Coord>() + offset;
  } else {
    read_pixels(Strip{sampler.grid, 1, 1}.from(offset), Pixels<Coord>{widened, 1, 1, count * dims});
  }
  // Spare lanes repeat the last point, so that they reach no other pixel and no edge.
  if (const int rest = count % kPoints) {
    std::copy_n(grid + (count - rest) * dims, rest * dims, last);
    for (int a = 0; a < dims; ++a) {
      for (int p = rest; p < kPoints; ++p) last[p * dims + a] = grid[(count - 1) * dims + a];
    }
  }

  Walk<Real, Coord, kMode> walk{
      VectorLocator<Real, Coord, kMode>(locator), sampler, tile, grid, last, groups};
  walk.run();
  const auto& extent = walk.extent;
  return {tile, {groups, walk.end}, {reduce_min(extent.low), reduce_max(extent.high) + int64_t{1}}};
}

template <class Real, class Coord>
auto* locate_function(Mode mode) {
  return mode == Mode::linear  ? locate_in<Real, Coord, Mode::linear>
         : mode == Mode::cubic ? locate_in<Real, Coord, Mode::cubic>
                               : locate_in<Real, Coord, Mode::nearest>;
}

}  // namespace

Footprint::Footprint(const Image& image, int dims, int side)
    : dims(dims), side(side), taps(0), span(0) {
  for (int a = 0; a < 3; ++a) {
    stride[a] = image.size[a] > 1 ? image.stride[a] : 0;
    for (int k = 0; k < 4; ++k) slot[a][k] = std::min<int64_t>(k, image.size[a] - 1) * stride[a];
  }
  for (std::uint8_t z = 0; z < (dims == 3 ? side : 1); ++z) {
    for (std::uint8_t y = 0; y < side; ++y) {
      for (std::uint8_t x = 0; x < side; ++x) {
        const int64_t offset = slot[0][x] + slot[1][y] + slot[2][z];
        tap[taps++] = {offset, untouched(0, x) | untouched(1, y) | untouched(2, z), {x, y, z}};
        span = std::max(span, offset);
      }
    }
  }
}

Tiling::Tiling(const GridSampler& sampler) : points(sampler.points()), tile_points(kLargestTile) {
  const Image& input = sampler.input;
  while (tile_points > kSmallestTile && tile_points * input.channels >= 2 * kLeastTileValues &&
         input.batch * divide_up(points, tile_points) < kWantedTiles) {
    tile_points /= 2;
  }
  per_grid = divide_up(points, tile_points);
  tile_points = std::min(tile_points, points);
}

Locator::Locator(const GridSampler& sampler, const Image& image, bool slopes)
    : sampler(sampler), footprint(image, sampler.dims, taps_of(sampler.mode)), slopes(slopes) {
  for (int a = 0; a < sampler.dims; ++a) {
    std::get<0>(axes)[a] = sampler.axis<float>(a);
    std::get<1>(axes)[a] = sampler.axis<double>(a);
  }
}

template <class Real>
Located<Real> Locator::locate(const Tile& tile, Group<Real>* groups) const {
  const auto function = sampler.coordinate == DType::f64
                            ? locate_function<Real, double>(sampler.mode)
                            : locate_function<Real, Real>(sampler.mode);
  return function(*this, tile, groups);
}

template Located<float> Locator::locate(const Tile&, Group<float>*) const;
template Located<double> Locator::locate(const Tile&, Group<double>*) const;

}  // namespace pyops::cpu::grid
