// The points of another source in motion. With these, the passes of passes.hpp give the rates at
// which their ordinary results change, as ops/tangent.hpp asks.
//
// A tap's weight is a product over the axes, so its rate of change is a sum of such products. In
// piece a, the weights of axis a have given way to their own rates, and its slopes likewise. Pieces
// add up as those beyond a seam do, and all of a point's read the same pixels one after another.
#pragma once

#include "cpu/sampling/locator.hpp"

namespace pyops::cpu::sampling {

// Of a tile's coordinates, by axis.
template <class Real>
struct Velocities {
  alignas(kVectorBytes) Real along[3][kLargestTile + kLanes<float>];  // rows end in whole vectors
};

class MovingSource : public CoordinateSource {
 public:
  // It keeps the groups of the points at rest, and their curvatures, beyond the pieces.
  MovingSource(const CoordinateSource& at_rest, int dims)
      : CoordinateSource(dims + 2), at_rest_(at_rest) {}

  Located<float> locate(const Locator&, const Tile&, Group<float>* groups) const final;
  Located<double> locate(const Locator&, const Tile&, Group<double>* groups) const final;

 protected:
  ~MovingSource() = default;

 private:
  virtual void find_velocities(const Tile&, Velocities<float>&) const = 0;
  virtual void find_velocities(const Tile&, Velocities<double>&) const = 0;

  template <class Real>
  Located<Real> locate_pieces(const Locator&, const Tile&, Group<Real>* groups) const;

  const CoordinateSource& at_rest_;
};

}  // namespace pyops::cpu::sampling
