// Locates a tile from its coordinates, which a source supplies in one of two forms.
#pragma once

#include "cpu/sampling/locator.hpp"

namespace pyops::cpu::sampling {

// Positions in pixels, by axis, as whole pixels and displacements from those. Lanes past the tile's
// end repeat its last point.
template <class Coord>
struct Positions {
  static constexpr int kRoom = kLargestTile + kLanes<float>;  // rows end in whole vectors
  alignas(kVectorBytes) Coord whole[3][kRoom], rest[3][kRoom];
};

// One of the two is null.
template <class Coord>
struct TileCoordinates {
  const Coord* grid;                  // (points, dims), in the sampler's `coords`
  const Positions<Coord>* positions;  // for a sampler that takes displacements
};

// `Coord` is the sampler's `coordinate`.
template <class Real, class Coord>
Located<Real> walk(const Locator& locator, const Tile& tile, TileCoordinates<Coord> coordinates,
                   Group<Real>* groups);

}  // namespace pyops::cpu::sampling
