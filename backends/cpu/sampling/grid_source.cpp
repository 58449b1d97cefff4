#include "cpu/sampling/grid_source.hpp"

#include "cpu/primitives/prefetch.hpp"
#include "cpu/sampling/pixels.hpp"
#include "cpu/sampling/walk.hpp"

namespace pyops::cpu::sampling {
namespace {

// Writes whole vectors.
template <int kDims, class Coord>
void join_planes(const Coord* planes, int64_t stride, int count, Coord* points) {
  using V = Vec<Coord>;
  for_each_vector<V::kSize>(count, [&](int64_t point, auto... tail) {
    V values[kDims];
    unroll<kDims>([&](int a) {
      prefetch<2>(planes + a * stride + point, count);
      values[a] = V::load(planes + a * stride + point, tail...);
    });
    interleave(values);
    unroll<kDims>([&](int a) { values[a].store(points + point * kDims + a * V::kSize); });
  });
}

// Reads the grid in place, unless it has to be widened or interleaved.
template <class Coord, class Real>
Located<Real> locate_as(const GridSource& source, const Locator& locator, const Tile& tile,
                        Group<Real>* groups) {
  const int dims = locator.sampler.dims;
  const int64_t image = tile.batch * source.batch_stride, first = image + tile.first * dims;
  alignas(kVectorBytes) Coord copied[kLargestTile * 3];
  const Coord* points = copied;
  if (source.plane_stride) {
    const auto join = dims == 2 ? join_planes<2, Coord> : join_planes<3, Coord>;
    join(source.grid.as<Coord>() + image + tile.first, source.plane_stride, tile.count, copied);
  } else if (source.grid.dtype == dtype_of<Coord>()) {
    points = source.grid.as<Coord>() + first;
  } else {
    read_pixels(Strip{source.grid, 1, 1}.from(first),
                Pixels<Coord>{copied, 1, 1, tile.count * dims});
  }
  return walk(locator, tile, TileCoordinates<Coord>{.grid = points}, groups);
}

}  // namespace

Located<float> GridSource::locate(const Locator& locator, const Tile& tile,
                                  Group<float>* groups) const {
  return locator.sampler.coordinate == DType::f64 ? locate_as<double>(*this, locator, tile, groups)
                                                  : locate_as<float>(*this, locator, tile, groups);
}

Located<double> GridSource::locate(const Locator& locator, const Tile& tile,
                                   Group<double>* groups) const {
  return locate_as<double>(*this, locator, tile, groups);
}

}  // namespace pyops::cpu::sampling
