// grid_sample: the shared sampling passes, with coordinates from a grid.
#include "cpu/runtime/operators.hpp"
#include "cpu/sampling/grid_source.hpp"
#include "cpu/sampling/passes.hpp"
#include "cpu/sampling/pixels.hpp"

namespace pyops::cpu {
namespace {

using namespace sampling;

Sampler sampler_of(const GridSampler& request, const GridSource& source) {
  const Coords in_pixels = request.displacement ? Coords::displacement : Coords::pixel;
  return {request, source, request.normalized ? Coords::normalized : in_pixels};
}

SlopeSink grid_writer(const GridSampleBackward& request) {
  return [&request](const Tile& tile, const Array& slopes) {
    const int64_t values = request.points() * request.dims, count = tile.count * request.dims;
    const int64_t bytes = request.input.batch * values * size_of(request.grad_grid.dtype);
    const Strip strip = Strip{request.grad_grid, 1, 1, bytes >= kStreamedBytes}.from(
        tile.batch * values + tile.first * request.dims);
    with_type<float, double>(slopes.dtype, [&]<class Real>(Real) {
      write_pixels(Pixels<Real>{slopes.as<Real>(), 1, 1, count}, strip);
    });
  };
}

}  // namespace

void run(const Context& context, const GridSample& request) {
  const GridSource source(request.grid, request.grid_batch_stride);
  const Sampler sampler = sampler_of(request, source);
  if (request.mode == Mode::nearest) {
    copy_nearest(context, sampler, request.output, {request.fill_bits, request.nan_bits});
  } else {
    interpolate(context, sampler, request.output);
  }
}

void run(const Context& context, const GridSampleBackward& request) {
  const GridSource source(request.grid, request.grid_batch_stride);
  const Sampler sampler = sampler_of(request, source);
  Reaches reaches = request.grad_input ? Reaches(context, sampler) : Reaches();
  if (request.grad_grid) {
    find_slopes(context, sampler, request.grad_output, grid_writer(request), reaches);
  }
  if (request.grad_input) {
    scatter(context, sampler, request.grad_output, request.grad_input, reaches);
  }
}

}  // namespace pyops::cpu
