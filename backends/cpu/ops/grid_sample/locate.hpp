// The first step of every pass: from coordinates to the pixels that they touch.
//
// A point becomes a block of 1, 2 or 4 slots a side that lies wholly inside the image, with one
// weight for each slot of each axis. Near an edge the block stays inside and the weights move to
// the slots that the padding names. So kernels know nothing of paddings, coordinate types or edges:
// they take one offset a point, and may read its whole block.
#pragma once

#include <array>
#include <span>
#include <tuple>

#include "cpu/primitives/range.hpp"
#include "cpu/primitives/simd.hpp"
#include "ops/grid_sample.hpp"

namespace pyops::cpu::grid {

// A point's flags. One says that it leaves a slot untouched, so most points have none.
constexpr int untouched(int axis, int slot) { return 1 << (4 * axis + slot); }
inline constexpr int kUndefined = untouched(3, 0);

// Blocks that interpolate have a multiple of this many taps.
inline constexpr int kTapBatch = 4;

// Where a block's slots are, in elements from its origin.
struct Footprint {
  struct Tap {
    int64_t offset;
    int flags;  // any of which leaves it untouched
    std::uint8_t slot[3];
  };

  int dims, side, taps;
  int64_t stride[3];
  int64_t slot[3][4];  // by axis; those that a short axis lacks repeat its last pixel
  int64_t span;        // the largest offset
  Tap tap[64];         // with x running fastest

  Footprint(const Image& image, int dims, int side);
};

// What a tap of that weight may multiply: 0 times a NaN or an infinity would be NaN.
template <class V>
PYOPS_INLINE V needed(V weight, V value) {
  return select(weight != V(0), value, V(0));
}

// The blocks of one vector of consecutive points. `Real` is the type of the sums.
template <class Real>
struct Group {
  using V = Vec<Real>;
  using Flags = typename V::Index;
  static constexpr int kPoints = V::kSize;

  int64_t origin[kPoints];
  int first, count;  // within the tile; the other lanes hold valid blocks too
  bool whole;        // no point has a flag, and the background is 0
  // A block that wraps around the image is cut at the seam. Each further piece is a group that
  // follows, and whose results add to this one's.
  bool adds;
  Flags flags;
  V background;
  V weight[3][4];                      // by axis and slot; 0 where that is not touched
  V slope[3][4], background_slope[3];  // set only on request
  V spare;  // An odd number of vectors spreads each member over the sets of the cache.

  PYOPS_INLINE V tap_weight(const Footprint& footprint, int tap) const {
    const auto& slot = footprint.tap[tap].slot;
    const V area = weight[0][slot[0]] * weight[1][slot[1]];
    return footprint.dims == 3 ? area * weight[2][slot[2]] : area;
  }
};

// The most points that are located at a time: enough for a plane's rows to stream, and few enough
// for their groups to stay in the L1 cache.
inline constexpr int kLargestTile = 512;

// A run of consecutive points of one grid.
struct Tile {
  int64_t batch, first;
  int count;
};

// The tiles of a call, numbered through the batch. They do not depend on the team.
struct Tiling {
  int64_t points, tile_points, per_grid;

  explicit Tiling(const GridSampler& sampler);

  Tile operator()(int64_t batch, int64_t number) const {
    const Range some = piece(number, tile_points, points);
    return {batch, some.begin, static_cast<int>(some.size())};
  }
};

template <class Real>
struct Located : Tile {
  std::span<const Group<Real>> groups;
  Range origins;  // holds them all

  // Calls body(groups, points) for each run of `length` points, a multiple of a group's.
  template <class Body>
  PYOPS_INLINE void for_each_run(int length, const Body& body) const {
    auto end = groups.begin();
    for (int point = 0; point < count; point += length) {
      const auto begin = end;
      while (end < groups.end() && end->first < point + length) ++end;
      body(std::span(begin, end), Range{point, std::min(point + length, count)});
    }
  }
};

struct Locator {
  const GridSampler& sampler;
  Footprint footprint;
  bool slopes;
  std::tuple<std::array<Axis<float>, 3>, std::array<Axis<double>, 3>> axes;

  // Origins are offsets into `image`, which has the input's size.
  Locator(const GridSampler& sampler, const Image& image, bool slopes);

  // The most groups that `points` points can make. Each vector of coordinates has its own seams.
  template <class Real>
  int64_t capacity(int64_t points) const {
    const int vectors = size_of(sampler.coordinate) / sizeof(Real);
    return divide_up(points, kLanes<Real>) *
           (sampler.padding == Padding::wrap ? vectors << sampler.dims : 1);
  }

  template <class Real>
  Located<Real> locate(const Tile& tile, Group<Real>* groups) const;
};

}  // namespace pyops::cpu::grid
