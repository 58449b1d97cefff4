#include "cpu/ops/warp/matrix_source.hpp"

namespace pyops::cpu::warp {
namespace {

template <int kDims, class Coord>
void place_rows(const Warper& call, const PixelMatrix matrix, const Tile& tile,
                Positions<Coord>& positions) {
  using V = Vec<double>;
  const bool projective = call.projective, as_scipy = call.as_scipy;
  for_each_row(call, tile, [&](const int64_t (&start)[3], int first, int count) {
    V pixel[3] = {V(double(start[0])) + V::iota(), double(start[1]), double(start[2])};
    const auto product = [&](int row) __attribute__((always_inline)) {
      const double* entries = matrix.entries + row * (kDims + 1);
      return as_scipy ? scipy_row_product<kDims>(entries, pixel)
                      : row_product<kDims>(entries, pixel);
    };
    for (int point = first; point < first + count; point += V::kSize, pixel[0] += V::kSize) {
      unroll<kDims>([&](int a) __attribute__((always_inline)) {
        const SplitPosition<Coord, V> split(projective ? projected(product(a), product(kDims))
                                                       : product(a));
        split.whole.store(positions.whole[a] + point);
        split.rest.store(positions.rest[a] + point);
      });
    }
  });
  const int last = tile.count - 1, spare = -tile.count & (kLanes<float> - 1);
  for (int a = 0; a < kDims; ++a) {
    std::fill_n(positions.whole[a] + tile.count, spare, positions.whole[a][last]);
    std::fill_n(positions.rest[a] + tile.count, spare, positions.rest[a][last]);
  }
}

template <class Coord, class Real>
Located<Real> locate_as(const MatrixSource& source, const Locator& locator, const Tile& tile,
                        Group<Real>* groups) {
  Positions<Coord> positions;
  source.place(tile, positions);
  return walk(locator, tile, TileCoordinates<Coord>{.positions = &positions}, groups);
}

}  // namespace

PixelMatrix MatrixSource::matrix_of(int64_t image) const {
  PixelMatrix matrix{};
  const int64_t first = call.matrices > 1 ? image * call.entries() : 0;
  if (call.matrix.dtype == DType::f32) {
    std::copy_n(call.matrix.as<float>() + first, call.entries(), matrix.entries);
  } else {
    std::copy_n(call.matrix.as<double>() + first, call.entries(), matrix.entries);
  }
  geometry.to_pixels(matrix.entries);
  return matrix;
}

template <class Coord>
[[gnu::noinline]] void MatrixSource::place(const Tile& tile, Positions<Coord>& positions) const {
  const auto rows = call.dims == 2 ? place_rows<2, Coord> : place_rows<3, Coord>;
  rows(call, matrix_of(tile.batch), tile, positions);
}

template void MatrixSource::place(const Tile&, Positions<float>&) const;

Located<float> MatrixSource::locate(const Locator& locator, const Tile& tile,
                                    Group<float>* groups) const {
  return locator.sampler.coordinate == DType::f64 ? locate_as<double>(*this, locator, tile, groups)
                                                  : locate_as<float>(*this, locator, tile, groups);
}

Located<double> MatrixSource::locate(const Locator& locator, const Tile& tile,
                                     Group<double>* groups) const {
  return locate_as<double>(*this, locator, tile, groups);
}

}  // namespace pyops::cpu::warp
