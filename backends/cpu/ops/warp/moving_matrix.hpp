// The points of a matrix that changes along a direction.
#pragma once

#include "cpu/ops/warp/matrix_source.hpp"
#include "cpu/sampling/moving_source.hpp"
#include "ops/motion.hpp"

namespace pyops::cpu::warp {

// The positions that a projective matrix gives, as Geometry and Motion take them.
template <int kDims, class V>
struct Projection {
  V position[kDims] = {}, inverse = V(1);

  Projection() = default;  // which does for an affine matrix
  PYOPS_INLINE Projection(const PixelMatrix& matrix, const V (&pixel)[3]) {
    const auto product = [&](int row) __attribute__((always_inline)) {
      return row_product<kDims>(matrix.entries + row * (kDims + 1), pixel);
    };
    const V divisor = product(kDims);
    inverse = select(divisor == V(0), V(0), V(1) / divisor);
    for (int a = 0; a < kDims; ++a) position[a] = product(a) * inverse;
  }
};

class MovingMatrix final : public MovingSource {
 public:
  MovingMatrix(const MatrixSource& at_rest, const Array& direction)
      : MovingSource(at_rest, at_rest.call.dims), at_rest_(at_rest), direction_(direction) {}

  std::array<double, kMostEntries> direction_of(int64_t image) const {
    const Warper& call = at_rest_.call;
    std::array<double, kMostEntries> entries{};
    with_type<float, double>(direction_.dtype, [&]<class T>(T) {
      const T* first = direction_.as<T>() + (call.matrices > 1 ? image * call.entries() : 0);
      std::copy_n(first, call.entries(), entries.begin());
    });
    return entries;
  }

 private:
  void find_velocities(const Tile& tile, Velocities<float>& to) const override { find(tile, to); }
  void find_velocities(const Tile& tile, Velocities<double>& to) const override { find(tile, to); }

  template <class Real>
  void find(const Tile& tile, Velocities<Real>& to) const {
    at_rest_.call.dims == 2 ? find_in_rows<2>(tile, to) : find_in_rows<3>(tile, to);
  }

  template <int kDims, class Real>
  void find_in_rows(const Tile& tile, Velocities<Real>& to) const {
    using V = Vec<double>;
    const Geometry<double>& geometry = at_rest_.geometry;
    const PixelMatrix matrix = at_rest_.matrix_of(tile.batch);
    const auto direction = direction_of(tile.batch);
    for_each_row(at_rest_.call, tile, [&](const int64_t (&start)[3], int first, int count) {
      V pixel[3] = {V(double(start[0])) + V::iota(), double(start[1]), double(start[2])};
      for (int point = first; point < first + count; point += V::kSize, pixel[0] += V::kSize) {
        const auto at =
            geometry.projective ? Projection<kDims, V>(matrix, pixel) : Projection<kDims, V>();
        const Motion<kDims, V> motion(geometry, direction.data(), pixel, at.position, at.inverse);
        for (int a = 0; a < kDims; ++a) motion.velocity[a].store(to.along[a] + point);
      }
    });
  }

  const MatrixSource& at_rest_;
  const Array direction_;
};

}  // namespace pyops::cpu::warp
