// The points of a grid, with velocities that are stored as they are.
#pragma once

#include "cpu/sampling/moving_source.hpp"
#include "ops/tangent.hpp"

namespace pyops::cpu::sampling {

class MovingGrid final : public MovingSource {
 public:
  MovingGrid(const CoordinateSource& at_rest, int dims, const GridDirection& direction)
      : MovingSource(at_rest, dims), dims_(dims), direction_(direction) {}

 private:
  void find_velocities(const Tile& tile, Velocities<float>& to) const override { read(tile, to); }
  void find_velocities(const Tile& tile, Velocities<double>& to) const override { read(tile, to); }

  template <class Real>
  void read(const Tile& tile, Velocities<Real>& to) const {
    with_type<float, double>(direction_.dtype, [&]<class T>(T) {
      const T* from =
          direction_.as<T>() + tile.batch * direction_.batch_stride + tile.first * dims_;
      for (int a = 0; a < dims_; ++a) {
        for (int p = 0; p < tile.count; ++p)
          to.along[a][p] = static_cast<Real>(from[p * dims_ + a]);
      }
    });
  }

  const int dims_;
  const GridDirection& direction_;
};

}  // namespace pyops::cpu::sampling
