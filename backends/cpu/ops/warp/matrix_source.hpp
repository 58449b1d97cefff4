// Coordinates that a matrix gives. They exist a tile at a time, in the L1 cache.
#pragma once

#include "cpu/sampling/walk.hpp"
#include "ops/transform.hpp"

namespace pyops::cpu::warp {

using namespace sampling;

// One image's matrix, from pixels to pixels.
struct PixelMatrix {
  double entries[kMostEntries];
};

// Calls body(pixel, point, count) for each run of a tile that lies in one row. `pixel` is where in
// the output the run starts, and `point` where in the tile.
template <class Body>
PYOPS_INLINE void for_each_row(const Warper& call, const Tile& tile, const Body& body) {
  const int64_t width = call.size[0], row = tile.first / width;
  int64_t pixel[3] = {tile.first % width, row % call.size[1], row / call.size[1]};
  for (int point = 0; point < tile.count;) {
    const int count = static_cast<int>(std::min<int64_t>(tile.count - point, width - pixel[0]));
    body(pixel, point, count);
    point += count, pixel[0] = 0;
    if (++pixel[1] == call.size[1]) pixel[1] = 0, ++pixel[2];
  }
}

// Its sampler takes displacements.
class MatrixSource final : public CoordinateSource {
 public:
  explicit MatrixSource(const Warper& call) : call(call), geometry(call) {}

  Located<float> locate(const Locator&, const Tile&, Group<float>* groups) const override;
  Located<double> locate(const Locator&, const Tile&, Group<double>* groups) const override;

  PixelMatrix matrix_of(int64_t image) const;

  template <class Coord>
  void place(const Tile& tile, Positions<Coord>& positions) const;

  const Warper& call;
  const Geometry<double> geometry;
};

}  // namespace pyops::cpu::warp
