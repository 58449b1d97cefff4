// Goes through a tile's coordinates, and chooses a way of vector_locator.hpp for each vector.
//
// Each way has a loop of its own, as one loop for all would have too few registers. These loops are
// the longest to compile of the whole backend, so all sources of coordinates share them.
#include "cpu/sampling/walk.hpp"

#include <algorithm>

#include "cpu/primitives/prefetch.hpp"
#include "cpu/sampling/vector_locator.hpp"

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

// Counts through an array of points, and gives their own positions a vector at a time.
template <class Coord>
class PixelCounter {
  using V = Vec<Coord>;

 public:
  PixelCounter(const int64_t* size, int64_t point) : size_(size) {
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

// Serves a tile's coordinates in groups of kLanes<Real> points.
template <class Real, class Coord>
class Reader {
  static constexpr int kPoints = kLanes<Real>;

 public:
  // Its vectors must be read in order.
  struct Cursor {
    const Coord *grid, *last;
    const Positions<Coord>* positions;
    int count, dims;
    bool displaced, split;
    PixelCounter<Coord> origins;

    // The group at `point`, from `lane` on.
    PYOPS_INLINE void read(int point, int lane, Coordinates<Coord>& input) {
      if (split) {
        for (int a = 0; a < 3 && (a < 2 || dims == 3); ++a) {
          input.origin[a] = Vec<Coord>::load(positions->whole[a] + point + lane);
          input.coordinate[a] = Vec<Coord>::load(positions->rest[a] + point + lane);
        }
        return;
      }
      const Coord* points = point + kPoints <= count ? grid + point * dims : last;
      dims == 2 ? load_points<2>(points + 2 * lane, input.coordinate)
                : load_points<3>(points + 3 * lane, input.coordinate);
      if (displaced) origins.next(input.origin);
    }
  };

  Reader(TileCoordinates<Coord> coordinates, const Sampler& sampler, const Tile& tile)
      : coordinates_(coordinates), sampler_(sampler), tile_(tile) {
    const int dims = sampler.dims, count = tile.count, rest = count % kPoints;
    if (!coordinates.grid || rest == 0) return;
    std::copy_n(coordinates.grid + (count - rest) * dims, rest * dims, last_);
    for (int a = 0; a < dims; ++a) {
      const Coord value = coordinates.grid[(count - 1) * dims + a];
      for (int p = rest; p < kPoints; ++p) last_[p * dims + a] = value;
    }
  }

  bool is_split() const { return coordinates_.positions; }

  // The last three repeat the sampler's and is_split(), as constants where the caller knows them.
  PYOPS_INLINE Cursor from(int point, int dims, bool displaced, bool split) const {
    const auto [grid, positions] = coordinates_;
    const PixelCounter<Coord> origins(sampler_.size, displaced && !split ? tile_.first + point : 0);
    return {grid, last_, positions, tile_.count, dims, displaced, split, origins};
  }

 private:
  const TileCoordinates<Coord> coordinates_;
  const Sampler& sampler_;
  const Tile& tile_;
  // A last group that is not full repeats its last point, so that it reaches no further pixel.
  alignas(kVectorBytes) Coord last_[kPoints * 3];
};

template <class Real, class Coord, Mode kMode>
struct Walk {
  using Vector = VectorLocator<Real, Coord, kMode>;
  enum class Place { interior, edge, anywhere };
  static constexpr int kPoints = kLanes<Real>;
  // Beside reading 36 taps or more, locating them is too cheap to need every loop.
  static constexpr bool kTuned = kMode != Mode::quintic;
  static constexpr Place kPlainEdge = kTuned ? Place::edge : Place::anywhere;
  // A shorter run of interior points does not pay for the change of loops. After each such run, the
  // next try is kBackoff times as far away.
  static constexpr int kShortRun = 4 * kPoints, kBackoff = 4;

  const Vector vector;
  const Sampler& sampler;
  const Tile& tile;
  const Reader<Real, Coord>& reader;
  Group<Real>* end;
  typename Vector::Extent extent{};

  PYOPS_INLINE void run() {
    const int stop = round_up(tile.count, kPoints);
    for (int point = 0, length = kPoints; point < stop;) {
      const int edge = take_interior(point, stop);
      if (edge == stop) break;
      length = edge - point < kShortRun ? kBackoff * length : kPoints;
      point = std::min(edge + length, stop);
      vector.has_plain_edges() ? take<kPlainEdge>(edge, point) : take<Place::anywhere>(edge, point);
    }
  }

  PYOPS_INLINE int take_interior(int point, int stop) {
    if (reader.is_split()) return take<Place::interior, Known::displacements, true>(point, stop);
    const Known known = vector.known();
    if constexpr (kTuned) {
      if (known == Known::usual) return take<Place::interior, Known::usual>(point, stop);
    }
    return known == Known::displacements ? take<Place::interior, Known::displacements>(point, stop)
                                         : take<Place::interior, Known::positions>(point, stop);
  }

  // Returns the first point that is left: `stop`, or that of a group which `kPlace` cannot serve.
  // kSplit counts only if something is known.
  template <Place kPlace, Known kKnown = Known::nothing, bool kSplit = false>
  [[gnu::noinline]] int take(int point, int stop) {
    // Copies, which the stores to groups cannot alias. Only the interior has the registers for all.
    const std::conditional_t<kPlace == Place::interior, Vector, const Vector&> vector =
        this->vector;
    auto extent = this->extent;
    Group<Real>* end = this->end;

    const int dims = kKnown == Known::usual ? 2 : sampler.dims, count = tile.count;
    const bool displaced =
        kKnown == Known::nothing ? sampler.displaced() : kKnown == Known::displacements;
    const bool split = kKnown == Known::nothing ? reader.is_split() : kSplit;
    auto cursor = reader.from(point, dims, displaced, split);
    Coordinates<Coord> input{};
    for (; point < stop; point += kPoints) {
      Group<Real>& group = *end++;
      group.first = point, group.count = std::min(kPoints, count - point);
      group.whole = true, group.adds = false;
#pragma GCC unroll 1
      for (int lane = 0; lane < kPoints; lane += kLanes<Coord>) {
        cursor.read(point, lane, input);
        if constexpr (kPlace == Place::interior) {
          if (!vector.template place_interior<kKnown>(input, group, lane, extent)) [[unlikely]] {
            this->extent = extent, this->end = &group;
            return point;
          }
        } else if constexpr (kPlace == Place::edge) {
          vector.place_at_edge(input, group, lane, extent);
        } else {
          end = vector.place_anywhere(input, group, lane, end, extent);
        }
      }
    }
    this->extent = extent, this->end = end;
    return point;
  }
};

template <class Real, class Coord, Mode kMode>
Located<Real> walk_as(const Locator& locator, const Tile& tile, const Reader<Real, Coord>& reader,
                      Group<Real>* const groups) {
  Walk<Real, Coord, kMode> walk{VectorLocator<Real, Coord, kMode>(locator), locator.sampler, tile,
                                reader, groups};
  walk.run();
  const auto& extent = walk.extent;
  return {tile, {groups, walk.end}, {reduce_min(extent.low), reduce_max(extent.high) + int64_t{1}}};
}

}  // namespace

template <class Real, class Coord>
Located<Real> walk(const Locator& locator, const Tile& tile, TileCoordinates<Coord> coordinates,
                   Group<Real>* groups) {
  const Mode mode = locator.sampler.mode;
  const auto chosen = mode == Mode::linear    ? walk_as<Real, Coord, Mode::linear>
                      : mode == Mode::cubic   ? walk_as<Real, Coord, Mode::cubic>
                      : mode == Mode::quintic ? walk_as<Real, Coord, Mode::quintic>
                                              : walk_as<Real, Coord, Mode::nearest>;
  return chosen(locator, tile, Reader<Real, Coord>(coordinates, locator.sampler, tile), groups);
}

template Located<float> walk(const Locator&, const Tile&, TileCoordinates<float>, Group<float>*);
template Located<float> walk(const Locator&, const Tile&, TileCoordinates<double>, Group<float>*);
template Located<double> walk(const Locator&, const Tile&, TileCoordinates<double>, Group<double>*);

}  // namespace pyops::cpu::sampling
