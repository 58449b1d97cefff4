// warp: the shared sampling passes, with coordinates from a matrix.
//
// For the matrix's gradient, each tile's slopes are summed in double as they appear. The tiles'
// sums are then added in their order, so the bits do not depend on the team.
#include "cpu/ops/warp/frames.hpp"
#include "cpu/ops/warp/matrix_source.hpp"
#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/passes.hpp"

namespace pyops::cpu {
namespace {

using namespace warp;

// Overwrites `sums`, which has the matrix's shape.
template <int kDims, bool kProjective, class Real>
void sum_tile(const MatrixSource& source, const Tile& tile, const Real* slopes, double* sums) {
  constexpr int kRows = kDims + kProjective, kColumns = kDims + 1;
  Geometry<double> geometry = source.geometry;
  geometry.projective = kProjective;
  const PixelMatrix matrix = kProjective ? source.matrix_of(tile.batch) : PixelMatrix{};
  std::fill_n(sums, kRows * kColumns, 0.0);
  for_each_row(source.call, tile, [&](const int64_t (&start)[3], int first, int count) {
    double pixel[3] = {double(start[0]), double(start[1]), double(start[2])};
    double level[kRows] = {}, moment[kRows] = {};  // along the row, only x changes
    for (int point = first; point < first + count; ++point, ++pixel[0]) {
      double own[kDims], position[kDims] = {}, by_row[kColumns], inverse = 1;
      for (int a = 0; a < kDims; ++a) own[a] = slopes[point * kDims + a];
      if constexpr (kProjective) {
        const double divisor = row_product<kDims>(matrix.entries + kDims * kColumns, pixel);
        inverse = divisor == 0 ? 0 : 1 / divisor;
        for (int a = 0; a < kDims; ++a) {
          position[a] = row_product<kDims>(matrix.entries + a * kColumns, pixel) * inverse;
        }
      }
      geometry.pull_back(own, position, inverse, by_row);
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
SlopeSink tile_summer(const MatrixSource& source, const Tiling& tiling, double* sums) {
  const Warper& call = source.call;
  const auto flat = call.projective ? sum_tile<2, true, Real> : sum_tile<2, false, Real>;
  const auto solid = call.projective ? sum_tile<3, true, Real> : sum_tile<3, false, Real>;
  return [&, sums, sum = call.dims == 2 ? flat : solid](const Tile& tile, const Array& slopes) {
    const int64_t number = tile.batch * tiling.per_image + tile.first / tiling.tile_points;
    sum(source, tile, slopes.as<Real>(), sums + number * call.entries());
  };
}

void find_matrix_gradient(const Context& context, const WarpBackward& request,
                          const MatrixSource& source, const Sampler& sampler, Reaches& reaches) {
  const Tiling tiling(sampler);
  const int entries = request.entries();
  const int64_t tiles = request.input.batch * tiling.per_image, each = tiles / request.matrices;
  const Workspace<double> sums(context, tiles * entries);
  const auto summer = request.input.dtype == DType::f64 ? tile_summer<double> : tile_summer<float>;
  find_slopes(context, sampler, request.grad_output, summer(source, tiling, sums.get()), reaches);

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
  const MatrixSource source(request);
  const Sampler sampler{request, source, Coords::displacement};
  Reaches reaches = request.grad_input ? Reaches(context, sampler) : Reaches();
  if (request.grad_matrix) find_matrix_gradient(context, request, source, sampler, reaches);
  if (request.grad_input) {
    scatter(context, sampler, request.grad_output, request.grad_input, reaches);
  }
}

}  // namespace pyops::cpu
