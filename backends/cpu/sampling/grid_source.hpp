// Coordinates that are stored: positions, or displacements from each point's own position.
#pragma once

#include "cpu/sampling/locator.hpp"

namespace pyops::cpu::sampling {

class GridSource final : public CoordinateSource {
 public:
  // `grid` is (batch, points, dims), in the order x, y, z. If it is shared, its batch_stride is 0.
  // With a plane_stride, it is (batch, dims, points).
  GridSource(const Array& grid, int64_t batch_stride, int64_t plane_stride = 0)
      : grid(grid), batch_stride(batch_stride), plane_stride(plane_stride) {}

  Located<float> locate(const Locator&, const Tile&, Group<float>* groups) const override;
  Located<double> locate(const Locator&, const Tile&, Group<double>* groups) const override;

  const Array grid;
  const int64_t batch_stride, plane_stride;
};

}  // namespace pyops::cpu::sampling
