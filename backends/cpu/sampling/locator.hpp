// The first step of every pass: from a tile of points to their stencils.
#pragma once

#include <array>
#include <span>
#include <tuple>
#include <vector>

#include "cpu/primitives/range.hpp"
#include "cpu/sampling/sampler.hpp"
#include "cpu/sampling/stencil.hpp"

namespace pyops::cpu::sampling {

// The most points that are located at a time: enough for a plane's rows to stream, and few enough
// for their groups to stay in the L1 cache.
inline constexpr int kLargestTile = 512;

// A run of consecutive points of one image.
struct Tile {
  int64_t batch, first;
  int count;
};

// The tiles of a call, numbered through the batch. They do not depend on the team.
struct Tiling {
  int64_t points, tile_points, per_image;

  explicit Tiling(const Sampler& sampler);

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

struct Locator;

// Where the coordinates of points come from. A source hands those of a tile to walk() (walk.hpp),
// so it costs one indirect call a tile and nothing a point.
class CoordinateSource {
 public:
  virtual Located<float> locate(const Locator&, const Tile&, Group<float>* groups) const = 0;
  virtual Located<double> locate(const Locator&, const Tile&, Group<double>* groups) const = 0;

  // It needs room for this many times the groups that its points make.
  const int copies;

 protected:
  explicit CoordinateSource(int copies = 1) : copies(copies) {}
  ~CoordinateSource() = default;
};

struct Locator {
  const Sampler& sampler;
  Footprint footprint;
  bool slopes;
  bool curvatures = false;  // take the place of the slopes
  std::tuple<std::array<Axis<float>, 3>, std::array<Axis<double>, 3>> axes;

  // Origins are offsets into `image`, which has the input's size.
  Locator(const Sampler& sampler, const Image& image, bool slopes);

  // The most groups that `points` points can make. Each vector of coordinates has its own seams.
  template <class Real>
  int64_t capacity(int64_t points) const {
    const int vectors = size_of(sampler.coordinate) / sizeof(Real);
    return divide_up(points, kLanes<Real>) * sampler.source.copies *
           (sampler.padding == Padding::wrap ? vectors << sampler.dims : 1);
  }

  // In a stack, origins count from `first_slice`.
  template <class Real>
  Located<Real> locate(const Tile& tile, Group<Real>* groups, int64_t first_slice = 0) const {
    Located<Real> located = sampler.source.locate(*this, tile, groups);
    if (sampler.is_stack()) move_to_slices(located, groups, first_slice);
    return located;
  }

 private:
  template <class Real>
  void move_to_slices(Located<Real>& tile, Group<Real>* groups, int64_t first_slice) const;

  // In a stack, the offset of each point's slice, for as many points as a slice and a tile have.
  std::vector<int64_t> slices_;
};

}  // namespace pyops::cpu::sampling
