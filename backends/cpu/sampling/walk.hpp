// Locates a tile: takes its coordinates from a reader, and chooses a way of vector_locator.hpp for
// each vector. Each source of coordinates includes this in one file.
//
// A Reader<Real, Coord> serves one tile, in groups of kLanes<Real> points:
//
//   kOnlyDisplacements                whether it never has positions, whose loops are then left out
//   Reader(source, sampler, tile)
//   from(point, dims, displaced)      a cursor for the groups from `point` on. The last two repeat
//                                     the sampler's, but may be constants.
//   cursor.read(point, lane, input)   the Coordinates of the group at `point`, from `lane` on
//
// A cursor's vectors are read in order. Lanes past the tile's end may hold any coordinates, but are
// cheapest if they reach no other pixel and no edge.
#pragma once

#include <algorithm>

#include "cpu/sampling/vector_locator.hpp"

namespace pyops::cpu::sampling {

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

// Goes through a tile's coordinates. Each way to place them has its own loop, as one loop for all
// would have too few registers.
template <class Real, class Coord, Mode kMode, class Reader>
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
  const Reader& reader;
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
    if constexpr (!Reader::kOnlyDisplacements) {
      const Known known = vector.known();
      if constexpr (kTuned) {
        if (known == Known::usual) return take<Place::interior, Known::usual>(point, stop);
      }
      if (known != Known::displacements)
        return take<Place::interior, Known::positions>(point, stop);
    }
    return take<Place::interior, Known::displacements>(point, stop);
  }

  // Returns the first point that is left: `stop`, or that of a group which `kPlace` cannot serve.
  template <Place kPlace, Known kKnown = Known::nothing>
  [[gnu::noinline]] int take(int point, int stop) {
    // Copies, which the stores to groups cannot alias. Only the interior has the registers for all.
    const std::conditional_t<kPlace == Place::interior, Vector, const Vector&> vector =
        this->vector;
    auto extent = this->extent;
    Group<Real>* end = this->end;

    const int dims = kKnown == Known::usual ? 2 : sampler.dims, count = tile.count;
    const bool displaced =
        kKnown == Known::nothing ? sampler.displaced() : kKnown == Known::displacements;
    auto cursor = reader.from(point, dims, displaced);
    Coordinates<Coord> input{};
    const auto place_group = [&](Group<Real>& group) __attribute__((always_inline)) {
      group.first = point, group.count = std::min(kPoints, count - point);
      group.whole = true, group.adds = false;
#pragma GCC unroll 1
      for (int lane = 0; lane < kPoints; lane += kLanes<Coord>) {
        cursor.read(point, lane, input);
        if constexpr (kPlace == Place::interior) {
          if (!vector.template place_interior<kKnown>(input, group, lane, extent)) return false;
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

template <template <class, class> class Reader, class Real, class Coord, Mode kMode, class Source>
Located<Real> locate_as(const Source& source, const Locator& locator, const Tile& tile,
                        Group<Real>* const groups) {
  const Reader<Real, Coord> reader(source, locator.sampler, tile);
  Walk<Real, Coord, kMode, Reader<Real, Coord>> walk{VectorLocator<Real, Coord, kMode>(locator),
                                                     locator.sampler, tile, reader, groups};
  walk.run();
  const auto& extent = walk.extent;
  return {tile, {groups, walk.end}, {reduce_min(extent.low), reduce_max(extent.high) + int64_t{1}}};
}

template <template <class, class> class Reader, class Real, class Source>
Located<Real> locate_from(const Source& source, const Locator& locator, const Tile& tile,
                          Group<Real>* groups) {
  const auto choose = [mode = locator.sampler.mode]<class Coord>(Coord) {
    return mode == Mode::linear    ? locate_as<Reader, Real, Coord, Mode::linear, Source>
           : mode == Mode::cubic   ? locate_as<Reader, Real, Coord, Mode::cubic, Source>
           : mode == Mode::quintic ? locate_as<Reader, Real, Coord, Mode::quintic, Source>
                                   : locate_as<Reader, Real, Coord, Mode::nearest, Source>;
  };
  const auto locate = locator.sampler.coordinate == DType::f64 ? choose(double{}) : choose(Real{});
  return locate(source, locator, tile, groups);
}

}  // namespace pyops::cpu::sampling
