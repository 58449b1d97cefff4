// warp: the shared sampling passes, with coordinates from a matrix.
//
// For the matrix's gradient, each tile's slopes are summed in double as they appear. The tiles'
// sums are then added in their order, so the bits do not depend on the team.
#include "cpu/ops/warp/frames.hpp"
#include "cpu/ops/warp/moving_matrix.hpp"
#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/passes.hpp"
#include "ops/tangent.hpp"

namespace pyops::cpu {
namespace {

using namespace warp;

// Adds to `sums`, which has the matrix's shape. With `moving`, a projective matrix alone, it adds
// the rate at which these terms change while the slopes stay as they are.
template <int kDims, bool kProjective, class Real>
void sum_tile(const MatrixSource& source, const MovingMatrix* moving, const Tile& tile,
              const Real* slopes, double* sums) {
  constexpr int kRows = kDims + kProjective, kColumns = kDims + 1;
  Geometry<double> geometry = source.geometry;
  geometry.projective = kProjective;
  const PixelMatrix matrix = kProjective ? source.matrix_of(tile.batch) : PixelMatrix{};
  std::array<double, kMostEntries> direction;
  if (moving) direction = moving->direction_of(tile.batch);
  for_each_row(source.call, tile, [&](const int64_t (&start)[3], int first, int count) {
    double pixel[3] = {double(start[0]), double(start[1]), double(start[2])};
    double level[kRows] = {}, moment[kRows] = {};  // along the row, only x changes
    for (int point = first; point < first + count; ++point, ++pixel[0]) {
      double own[kDims], by_row[kColumns];
      for (int a = 0; a < kDims; ++a) own[a] = slopes[point * kDims + a];
      const auto at =
          kProjective ? Projection<kDims, double>(matrix, pixel) : Projection<kDims, double>();
      if (kProjective && moving) {
        Motion<kDims, double>(geometry, direction.data(), pixel, at.position, at.inverse)
            .pull_back_change(geometry, own, at.position, at.inverse, by_row);
      } else {
        geometry.pull_back(own, at.position, at.inverse, by_row);
      }
      const double x = geometry.output.coordinate(0, pixel[0]);
      for (int r = 0; r < kRows; ++r) level[r] += by_row[r], moment[r] += by_row[r] * x;
    }
    for (int r = 0; r < kRows; ++r) {
      double* row = sums + r * kColumns;
      row[0] += moment[r], row[kDims] += level[r];
      for (int b = 1; b < kDims; ++b) row[b] += level[r] * geometry.output.coordinate(b, pixel[b]);
    }
  });
}

template <class Real>
SlopeSink tile_summer(const MatrixSource& source, const MovingMatrix* moving, const Tiling& tiling,
                      double* sums) {
  const Warper& call = source.call;
  const auto flat = call.projective ? sum_tile<2, true, Real> : sum_tile<2, false, Real>;
  const auto solid = call.projective ? sum_tile<3, true, Real> : sum_tile<3, false, Real>;
  return [&, moving, sums, sum = call.dims == 2 ? flat : solid](const Tile& tile,
                                                                const Array& slopes) {
    const int64_t number = tile.batch * tiling.per_image + tile.first / tiling.tile_points;
    sum(source, moving, tile, slopes.as<Real>(), sums + number * call.entries());
  };
}

void find_matrix_gradient(const Context& context, const WarpBackward& request,
                          const MatrixSource& source, const MovingMatrix* moving,
                          const Sampler& sampler, Reaches& reaches) {
  const Tiling tiling(sampler);
  const int entries = request.entries();
  const int64_t tiles = request.input.batch * tiling.per_image, each = tiles / request.matrices;
  const Workspace<double> sums(context, tiles * entries);
  std::fill_n(sums.get(), tiles * entries, 0.0);
  const auto summer = request.input.dtype == DType::f64 ? tile_summer<double> : tile_summer<float>;
  find_slopes(context, sampler, request.grad_output, summer(source, nullptr, tiling, sums.get()),
              reaches);
  if (moving && request.projective) {
    find_slopes(context, {request, source, Coords::displacement}, request.grad_output,
                summer(source, moving, tiling, sums.get()), reaches);
  }

  with_type<float, double>(request.grad_matrix.dtype, [&]<class T>(T) {
    for (int64_t m = 0; m < request.matrices; ++m) {
      double total[kMostEntries] = {};
      for (int64_t tile = m * each; tile < (m + 1) * each; ++tile) {
        for (int e = 0; e < entries; ++e) total[e] += sums.get()[tile * entries + e];
      }
      std::copy_n(total, entries, request.grad_matrix.as<T>() + m * entries);
    }
  });
}

// `moving`, if there is one, sets the points of `source` in motion.
void differentiate(const Context& context, const WarpBackward& request, const MatrixSource& source,
                   const MovingMatrix* moving) {
  const CoordinateSource& points = moving ? *moving : static_cast<const CoordinateSource&>(source);
  const Sampler sampler{request, points, Coords::displacement};
  Reaches reaches = request.grad_input ? Reaches(context, sampler) : Reaches();
  if (request.grad_matrix) find_matrix_gradient(context, request, source, moving, sampler, reaches);
  if (request.grad_input) {
    scatter(context, sampler, request.grad_output, request.grad_input, reaches);
  }
}

}  // namespace

void run(const Context& context, const Warp& request) {
  if (request.frames) return warp_frames(request);
  const MatrixSource source(request);
  const Sampler sampler{request, source, Coords::displacement};
  if (request.mode == Mode::nearest) {
    copy_nearest(context, sampler, request.output, {request.fill_bits, request.nan_bits});
  } else {
    interpolate(context, sampler, request.output);
  }
}

void run(const Context& context, const WarpBackward& request) {
  differentiate(context, request, MatrixSource(request), nullptr);
}

void run(const Context& context, const WarpTangent& request) {
  const MatrixSource source(request);
  const MovingMatrix moving(source, request.direction);
  interpolate(context, {request, moving, Coords::displacement}, request.output);
}

void run(const Context& context, const WarpSecond& request) {
  const MatrixSource source(request);
  const MovingMatrix moving(source, request.direction);
  differentiate(context, request, source, &moving);
}

}  // namespace pyops::cpu
